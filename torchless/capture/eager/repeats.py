"""Notices work that comes again. Its *signature* has all that the work can see but its tensors' values."""

from collections.abc import Callable
from typing import Any

from torchless.core.dispatch.state import active, diverted
from torchless.core.forms import registry
from torchless.core.primitives import settings
from torchless.core.tensor import dtypes
from torchless.core.tensor.shape_caches import charge

Signature = tuple[Any, ...]
_SIGHTINGS = 3  # at which work is recorded
_PATIENCE, _LONGEST_PAUSE = 16, 64  # times


class _Known:
    def __init__(self, signature: Signature, recording: Any) -> None:
        self.signature, self.recording = signature, recording
        self.zeros = [(at, each) for at, each in enumerate(signature) if isinstance(each, float | complex) and not each]

    def matches(self, signature: Signature) -> bool:
        """0.0 equals -0.0, but their quotients differ."""
        return signature == self.signature and (
            not self.zeros or all(repr(signature[at]) == repr(zero) for at, zero in self.zeros)
        )


@settings.route_cache
def _by_hash(*ambient: Any) -> dict[int, Any]:
    """A `_Known`, or how often the work has come. Only the signatures of recorded work are kept."""
    return {}


class Repeats:
    """Of one kind of work. Where that does not repeat, it pays for a signature ever more seldom."""

    def __init__(self) -> None:
        self._misses = self._pause = 0

    def is_open(self) -> bool:
        if self._pause > 0:
            self._pause -= 1
            return False
        return not (diverted and registry.is_watched())

    def miss(self, count: int = 1) -> None:
        self._misses += count
        self._pause = min(self._misses - _PATIENCE, _LONGEST_PAUSE)

    def find(self, signature: Signature, record: Callable[..., Any], *args: Any) -> Any:
        """The recording, or None. `record(*args)` makes one, or raises `flat.Refused`."""
        try:
            key = hash(signature)
        except TypeError:  # it has a list
            return self.miss()
        table = _by_hash(settings.deterministic, settings.matmul_precision, dtypes.default, bool(active))
        if type(known := table.get(key, 0)) is _Known:
            if not known.matches(signature):
                return self.miss()
            self._misses = 0
            return known.recording
        charge()
        table[key] = known + 1
        if known + 1 != _SIGHTINGS:
            return self.miss()
        self.miss(_SIGHTINGS)
        try:
            table[key] = known = _Known(signature, record(*args))
        except RuntimeError:  # a refusal, or an error that the work itself will raise unless the zeros were its cause
            return None
        charge(len(signature) // 8)
        return known.recording
