"""Decides, for one compiled function or one module inside it, whether a call replays, records or runs its Python."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torchless.capture import budget, reports
from torchless.capture.budget import now, since
from torchless.capture.guards import ambient
from torchless.capture.guards.trace import Trace
from torchless.capture.replay import MISSED, Attempt, Call, Replay
from torchless.capture.reports import Declined, Reason
from torchless.core.lazy.observing import current, observers
from torchless.core.tensor import Tensor
from torchless.core.tensor.layout import Layout
from torchless.core.tensor.thread_state import mode
from torchless.engine import compiled

MOST_SIGNATURES, MOST_VARIANTS = 32, 4
"""Signatures with recordings at one site, and recordings for one signature."""

_ON_CREDIT, _ON_CREDIT_FOR_A_MODULE = 6, 4  # attempts that need not be paid for by saved time
_FIRST_WAIT = 128  # calls until the next attempt after a refusal. Each further refusal quadruples it
_HOPELESS_AFTER, _STALE_AFTER = 4, 8  # misses in a row
_RARE_UNTIL = 16  # misses before a signature's modules are tried singly, at a site where other signatures replay
_MOST_TRACES = 3
_LIKE_REFUSALS = 2  # refusals in a row among modules of one class, after which the others delay their first attempt
_LONGEST_SLEEP = 256
_IDLE_SLEEPS, _RARE_SLEEPS = 2, 16
_MOST_SIGHTINGS = 256
_LAUNCHES_FOR_A_MODULE = 12  # with fewer, a module's guard takes as long as its Python
_NUMBERS = (int, float)
_KEYED_BY_VALUE = (bool, int, float, str, type(None))

Key = tuple[Any, ...]  # of a signature

_sites: weakref.WeakSet["Site"] = weakref.WeakSet()
_module_sites: dict[int, "Site"] = {}
_module_replays = [0]
_class_traces: weakref.WeakKeyDictionary[type, Trace] = weakref.WeakKeyDictionary()
_class_refusals: weakref.WeakKeyDictionary[type, dict[Key, int]] = weakref.WeakKeyDictionary()


class _Signature:
    """What is known of the calls with the same layouts and simple values as arguments."""

    __slots__ = ("free", "may_inherit", "misses", "refusals", "replays", "timing", "trace", "traces", "wait")

    def __init__(self, key: Key, wait: int) -> None:
        self.free = [at for at, part in enumerate(key[1:]) if part is int or part is float]  # numbers that may vary
        self.wait = wait  # calls until the next attempt
        self.misses = self.refusals = self.traces = 0
        self.may_inherit = True  # it may start from the trace of another signature, or of a module of its class
        self.replays: list[Replay] = []
        self.trace: Trace | None = None
        self.timing = budget.Timing()


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    parts = [
        each._layout if isinstance(each, Tensor) else each if type(each) in _KEYED_BY_VALUE else type(each)
        for each in ((*args, *kwargs, *kwargs.values()) if kwargs else args)
    ]
    return mode.enabled, *parts


class Site:
    def __init__(self, target: Any, is_module: bool = False, first_wait: int = 1) -> None:
        """Only the name of `target`, a function or a class, is kept."""
        self.name, self._where = _description(target)
        self._class, self._first_wait = target if is_module else None, first_wait
        self.reset()
        _sites.add(self)

    def reset(self) -> None:
        self.asleep: float = 0  # how many more calls run eagerly, without even a look at their signatures
        self.module_caller: Callable[..., Any] | None = None  # what calls its modules meanwhile
        self._idle_calls, self._seen_replays = 0, -1
        self._layouts: list[Layout] = []  # of the last miss's arguments
        self._missed: Key = ()
        self._free: set[int] = set()  # positions in a key at which a number has changed, and counts only by its type
        self._pinned: set[int] = set()  # those where it has turned out to count by its value
        self._steady = 0  # how many misses in a row before that one had the same layouts
        self._signatures: OrderedDict[Key, _Signature] = OrderedDict()
        self._recorded: OrderedDict[Key, _Signature] = OrderedDict()
        self._trace: Trace | None = None
        self._misses, self._has_recorded, self._is_counting = 0, False, True
        self._account = budget.Account(_ON_CREDIT if self._class is None else _ON_CREDIT_FOR_A_MODULE)

    def signatures_so_far(self) -> list[Any] | None:
        """All signatures that it has seen. None if it has lost count, or runs inside another site's recording."""
        is_complete = self._is_counting and not (observers and current())
        return [*self._signatures, *self._recorded] if is_complete else None

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], records: bool = True
    ) -> Any:
        if observers and current():  # a part of what is being recorded
            return function(*args, **kwargs)
        if self.asleep:
            self.asleep -= 1
            return compiled.with_module_caller(self.module_caller, function, args, kwargs)
        if (obstacle := ambient.obstacle()) is not None:
            reports.note_declined(self.name, Reason(obstacle, *self._where))
            return compiled.with_module_caller(None, function, args, kwargs)
        key = signature_of(args, kwargs) if self._class is None else signature_of(*args[1:])
        key, call = self.loosened(key) if self._free else key, Call(function, args, kwargs)
        if (signature := self._recorded.get(key)) is None:
            return self._miss(key, signature, call, records)
        if (timing := signature.timing).until_trial <= 0:
            return self._on_trial(key, signature, call, records)
        timing.until_trial -= 1
        began = now()
        if (result := self._replay(key, signature, call)) is MISSED:
            return self._miss(key, signature, call, records, since(began, budget.MISS))
        timing.hits += 1
        # Python's time may leave out kernels that it ran ahead of, so only a trial can show a loss.
        self._account.saved(max(timing.python - since(began, budget.REPLAY), 0.0))
        return result

    def loosened(self, key: Key) -> Key:
        """With its type in place of each number that has been changing."""
        return tuple(
            [type(part) if at in self._free and type(part) in _NUMBERS else part for at, part in enumerate(key)]
        )

    def _with_changed_numbers_free(self, key: Key) -> Key:
        last, self._missed = self._missed, key
        if self._class is not None or len(last) != len(key):
            return key
        pairs = enumerate(zip(key, last))
        changed = {at for at, (now, before) in pairs if type(now) is type(before) in _NUMBERS and now != before}
        if not changed - self._pinned:
            return key
        self._free |= changed - self._pinned
        if (key := self.loosened(key)) == self.loosened(last) and key not in self._signatures:
            self._first_sighting(key).wait = 0
        return key

    def _replay(self, key: Key, signature: _Signature, call: Call) -> Any:
        roots, numbers = call.roots(signature.free), signature.free and call.numbers(signature.free)
        for replay in signature.replays:
            if replay.refusal is not None:
                self._decline(key, signature, Reason(replay.refusal))
                self._forget(key, signature)
                break
            if (result := replay.run(roots, numbers)) is not MISSED:
                reports.replays[self.name] += 1
                _module_replays[0] += self._class is not None
                self._misses = signature.misses = 0
                if signature.replays and replay is not signature.replays[0]:
                    signature.replays = [replay, *(each for each in signature.replays if each is not replay)]
                return result
        return MISSED

    def _forget(self, key: Key, signature: _Signature) -> None:
        self._recorded.pop(key, None)
        signature.replays = []
        signature.timing.restart()

    def _on_trial(self, key: Key, signature: _Signature, call: Call, records: bool) -> Any:
        replays = not signature.timing.is_pythons_turn
        budget.drain()
        began = now()
        result = self._replay(key, signature, call) if replays else compiled.with_module_caller(None, *call)
        if result is MISSED:
            return self._miss(key, signature, call, records, since(began, budget.MISS))
        budget.drain()
        saved = signature.timing.tried(since(began, budget.REPLAY if replays else budget.PYTHON), replays)
        if saved is not None and saved < 0:
            self._account.lost_trial(-saved)
            self._decline(key, signature, Reason("takes less time as Python than its guard and replay do"))
            self._forget(key, signature)
        return result

    def _miss(self, key: Key, signature: _Signature | None, call: Call, records: bool, lost: float = 0.0) -> Any:
        """`lost` is the time of the guards that have just failed."""
        if signature is None:
            key = self._with_changed_numbers_free(key)
            signature = self._signatures.get(key) or self._first_sighting(key)
        timing, account = signature.timing, self._account
        self._misses += 1
        signature.misses += 1
        layouts = [part for part in key if type(part) is Layout]
        self._steady, self._layouts = self._steady + 1 if layouts == self._layouts else 0, layouts
        timing.lost += lost
        account.saved(-lost)
        if signature.misses > _STALE_AFTER and signature.replays:
            self._forget(key, signature)
        if not signature.wait and not signature.refusals and self._like_refusals().get(key, 0) >= _LIKE_REFUSALS:
            self._put_off(signature)
        if not signature.wait and records and account.allows_attempt(timing):
            return self._timed_attempt(key, signature, call)
        signature.wait = max(signature.wait - 1, 0)
        # Replaying its modules singly is no use if the shapes keep changing, since theirs would change too.
        tries_modules = bool(signature.refusals) or min(self._misses, self._steady + 1) > _HOPELESS_AFTER
        if self._misses > _STALE_AFTER and not self._recorded:  # even computing the signature costs time
            self._sleep(signature, tries_modules)
        if not signature.refusals and self._misses == _STALE_AFTER:
            reports.note_declined(self.name, Reason("gets other sizes, numbers or state each time", *self._where))
        is_rare = self._recorded and signature.misses <= _RARE_UNTIL
        calls, began = 1 + int(self.asleep), now()
        result = compiled.with_module_caller(_call_module if tries_modules and records and not is_rare else None, *call)
        timing.python = min(timing.python, since(began, budget.PYTHON))
        timing.runs += calls if self._steady else 1
        account.ran_python(timing.python * calls)
        return result

    def _sleep(self, signature: _Signature, tries_modules: bool) -> None:
        self._is_counting = False
        self.asleep = calls = min(signature.wait or self._misses, _LONGEST_SLEEP)
        signature.wait = max(signature.wait - calls, 0)
        # Looking up each module's site costs a tenth of a small layer's time, so it becomes rare while none replays.
        self._idle_calls = self._idle_calls + calls if self._seen_replays == _module_replays[0] else 0
        self._seen_replays = _module_replays[0]
        sleeps = self._idle_calls // _LONGEST_SLEEP
        is_idle = self._class is None and sleeps >= _IDLE_SLEEPS and sleeps % _RARE_SLEEPS
        self.module_caller = _call_module if tries_modules and not is_idle else None

    def _timed_attempt(self, key: Key, signature: _Signature, call: Call) -> Any:
        began, timing = now(), signature.timing
        try:
            return self._attempt(key, signature, call)
        finally:
            timing.python = min(timing.python, seconds := since(began, budget.ATTEMPT))
            self._account.attempted(seconds - timing.python)

    def _first_sighting(self, key: Key) -> _Signature:
        """The first call is never recorded: it may be the only one, and it does set-up that later ones skip."""
        signature = self._signatures[key] = _Signature(key, self._first_wait)
        if len(self._signatures) > _MOST_SIGHTINGS:
            self._signatures.popitem(last=False)
            self._is_counting = False
        return signature

    def _attempt(self, key: Key, signature: _Signature, call: Call) -> Any:
        inherited = None
        if signature.may_inherit and signature.trace is None:
            inherited = self._trace or (self._class and _class_traces.get(self._class))
        try:
            trace = signature.trace or inherited
            attempt = Attempt(call, signature.free, trace, signature.timing.most_values(), _site_of_backward)
        except Declined as refusal:
            if signature.trace is not None:
                self._decline(key, signature, refusal.reason)
                return compiled.with_module_caller(_call_module, *call)
            attempt = Attempt(call, signature.free, None, 0, _site_of_backward)
        change = self._change(signature, call) if self._has_recorded and reports.logs_recordings() else None
        result = compiled.with_module_caller(None, attempt.run, (), {})
        # A number that chooses among many paths does better with a signature for each value.
        has_many_paths = attempt.replay is None and signature.traces == _MOST_TRACES
        if pinned := attempt.pinned or (attempt.tested if has_many_paths else ()):
            self._pinned |= {position + 1 for position in pinned}
            self._free -= self._pinned
            self._trace = self._trace or (None if attempt.reason else attempt.trace)
        elif attempt.reason is not None and inherited and attempt.is_recording:
            signature.may_inherit = False  # the other call's trace may be to blame
        elif attempt.reason is not None:
            self._decline(key, signature, attempt.reason)
        elif attempt.replay is not None:
            self._keep(key, signature, attempt.replay, signature.trace or inherited)
            if change is not None:
                reports.note_recorded_again(self.name, ":".join(map(str, self._where)), change)
        elif signature.traces == _MOST_TRACES:
            self._decline(key, signature, Reason("takes another path through its Python each time"))
        else:
            if signature.trace is not None:
                attempt.trace.absorb(signature.trace)
            signature.trace, signature.traces = attempt.trace, signature.traces + 1
            self._trace = self._trace or attempt.trace
            if self._class is not None:
                _class_traces[self._class] = attempt.trace
        return result

    def _change(self, signature: _Signature, call: Call) -> str:
        if signature.replays:
            return signature.replays[0].change(call.roots(signature.free))
        shown = (*call.args, *call.kwargs.values()) if self._class is None else (*call.args[1], *call.args[2].values())
        arguments = ", ".join(map(_brief, shown))
        return f"its arguments are now ({arguments}), with grad mode {'on' if mode.enabled else 'off'}"

    def _decline(self, key: Key, signature: _Signature, reason: Reason) -> None:
        reports.note_declined(self.name, reason if reason.file else Reason(reason.text, *self._where))
        counts = self._like_refusals()
        if len(counts) > _MOST_SIGHTINGS:
            counts.clear()
        counts[key] = counts.get(key, 0) + 1
        self._put_off(signature)

    def _like_refusals(self) -> dict[Key, int]:
        """Refusals by signature, shared by the modules of a class: they are alike, and attempts are costly."""
        return {} if self._class is None else _class_refusals.setdefault(self._class, {})

    def _put_off(self, signature: _Signature) -> None:
        signature.wait = _FIRST_WAIT << 2 * signature.refusals
        signature.refusals += 1
        signature.trace, signature.traces = None, 0

    def _keep(self, key: Key, signature: _Signature, replay: Replay, trace: Any) -> None:
        if self._class is not None and replay.recorded_launches < _LAUNCHES_FOR_A_MODULE:
            self.asleep = float("inf")
            return
        reports.recordings[self.name] += 1
        self._like_refusals().pop(key, None)
        self._trace, self._has_recorded = trace, True
        signature.replays = [replay, *signature.replays[: MOST_VARIANTS - 1]]
        signature.trace, signature.wait = None, 1
        signature.misses = signature.traces = signature.refusals = 0
        self._recorded[key] = signature
        self._recorded.move_to_end(key)
        if len(self._recorded) > MOST_SIGNATURES:
            self._forget(*next(iter(self._recorded.items())))


def _site_of_backward(function: Callable[..., Any]) -> Site:
    """Its forward pass is already being replayed, so even its first call will not be the only one."""
    return Site(function, first_wait=0)


def _call_module(
    run: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], kind: Any = None
) -> Any:
    """`kind` is what modules with the same code share, if that is not their class."""
    if (site := _module_sites.get(id(module))) is None:
        site = _module_sites[id(module)] = Site(kind or type(module), is_module=True)
        weakref.finalize(module, _module_sites.pop, id(module), None).atexit = False
        if not module._modules and type(module).__module__.startswith("torch."):  # a layer is an op or two
            site.asleep = float("inf")
    if site.asleep:
        site.asleep -= 1
        return run(module, args, kwargs)
    return site.call(run, (module, args, kwargs), {})


def reset() -> None:
    for site in list(_sites):
        site.reset()
    _module_sites.clear()
    _class_traces.clear()
    _class_refusals.clear()


def _description(target: Any) -> tuple[str, tuple[Any, ...]]:
    """A name, and a file and line."""
    function = getattr(target, "forward", target)
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(target, "__qualname__", None) or type(target).__qualname__
    return name, (code.co_filename, code.co_firstlineno) if code else ()


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype._name}{list(value.shape)} on {value.device}"
    return repr(value)[:40] if type(value) in _KEYED_BY_VALUE else type(value).__name__
