"""The unpickler behind `weights_only=True`, and the list of what it may call."""

import collections
import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import _legacy_types, _tensor, _utils
from torch.storage import NAMED_TYPES, TypedStorage, UntypedStorage
from torchless.core.tensor import dtypes, memory_formats

_added: dict[Any, None] = {}
_CONTAINERS = (set, collections.OrderedDict, collections.Counter, torch.Size)
_FILLED_BY = {pickle.APPENDS: list, pickle.SETITEMS: dict, pickle.ADDITEMS: set}
_REFUSED_OPCODES = (pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.BYTEARRAY8)


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let files name these classes and functions. An item may be a pair with the name that files use."""
    _added.update(dict.fromkeys(safe_globals))


def get_safe_globals() -> list[Any]:
    return list(_added)


def clear_safe_globals() -> None:
    _added.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    new = [item for item in safe_globals if item not in _added]
    add_safe_globals(new)
    try:
        yield
    finally:
        for item in new:
            _added.pop(item, None)


def _by_name(items: Iterable[Any]) -> dict[str, Any]:
    pairs = (item if isinstance(item, tuple) else (item, f"{item.__module__}.{item.__qualname__}") for item in items)
    return {name: item for item, name in pairs}


def _encode(text: str, encoding: str) -> bytes:
    """Protocol 2 spells bytes as Latin-1 text. Other codecs would import modules."""
    if encoding not in ("latin1", "latin-1"):
        raise pickle.UnpicklingError(f"bytes are encoded as {encoding!r}")
    return str.encode(text, "latin1")


def _of_contents(kind: type) -> Callable[..., Any]:
    """`bytes` or `bytearray`, without the form that allocates any given length."""
    return lambda contents=b"", *encoding: kind(_encode(contents, *encoding) if encoding else memoryview(contents))


def _built_in() -> dict[str, Any]:
    rebuilders = [_tensor._rebuild_from_type_v2, torch.serialization._get_layout]
    classes = [*_CONTAINERS, complex, torch.device, torch.Tensor, torch.nn.Parameter, TypedStorage, UntypedStorage]
    classes += [*NAMED_TYPES.values(), *_legacy_types.on("cpu").values(), *_legacy_types.on("cuda").values()]
    named = _by_name(rebuilders + classes)
    # By the names that they stand under, since programs replace them.
    named |= {f"torch._utils.{name}": each for name, each in vars(_utils).items() if name.startswith("_rebuild_")}
    named |= {str(value): value for value in (*dtypes.BY_NAME.values(), *memory_formats.LAYOUTS.values())}
    named |= {f"torch.cuda.{kind.__name__}": kind for kind in NAMED_TYPES.values()}
    return (
        named
        | {f"builtins.{kind.__name__}": _of_contents(kind) for kind in (bytes, bytearray)}
        | {"_codecs.encode": _encode}
    )


def allowed_names() -> dict[str, Any]:
    return _by_name(get_safe_globals()) | _built_in()


def full_name(module: str, name: str) -> str:
    return f"{'builtins' if module == '__builtin__' else module}.{name}"


class Refusal(pickle.UnpicklingError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"Weights only load failed: {what}. If you trust the file's source, allow what it needs with "
            "torch.serialization.add_safe_globals, or pass weights_only=False, which lets the file run any code."
        )


class WeightsUnpickler(pickle._Unpickler):
    """The pure Python unpickler, because each of its steps can be checked before it is taken."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, **options)
        self._added = _by_name(get_safe_globals())
        self._known = allowed_names()
        self._known_ids = set(map(id, self._known.values()))

    def find_class(self, module: str, name: str) -> Any:
        if (wanted := full_name(module, name)) not in self._known:
            raise Refusal(f"Unsupported global: GLOBAL {wanted} is not an allowed global")
        return self._known[wanted]

    def _check_call(self, function: Any, arguments: Any) -> None:
        if id(function) not in self._known_ids or type(arguments) is not tuple:
            raise Refusal(f"the file calls a {type(function).__name__} that is not an allowed global")
        if function is _tensor._rebuild_from_type_v2:
            self._check_call(arguments[0], arguments[2])
        elif function in _CONTAINERS:
            # A tensor can stand for any number of values in a few bytes.
            if not all(isinstance(argument, list | tuple | dict) for argument in arguments):
                raise Refusal(f"the file fills a {function.__name__} from something that is no list or dict")
        elif function is not torch.nn.Parameter and self._makes_memory(function):
            raise Refusal(f"the file calls {function.__name__}, which it may only name")

    def _makes_memory(self, function: Any) -> bool:
        if function in self._added.values() or not isinstance(function, type):
            return False
        return isinstance(function, _legacy_types.TensorType) or issubclass(
            function, torch.Tensor | TypedStorage | UntypedStorage
        )

    def _require_own(self, target: Any, plain: Any) -> None:
        """Only what the file has made may be changed: never a class, a function or a tensor's fields."""
        if not isinstance(target, plain) and type(target) not in self._added.values():
            raise Refusal(f"the file changes an object of type {type(target).__module__}.{type(target).__name__}")

    def _check(self, opcode: bytes) -> None:
        stack = self.stack
        if opcode in _REFUSED_OPCODES:
            raise Refusal(f"the file uses the pickle opcode {opcode!r}")
        if opcode in (pickle.REDUCE, pickle.NEWOBJ):
            self._check_call(*stack[-2:])
        elif opcode == pickle.NEWOBJ_EX:
            self._check_call(*stack[-3:-1])
        elif opcode == pickle.BUILD:
            self._require_own(stack[-2], collections.OrderedDict)
        elif opcode == pickle.APPEND:
            self._require_own(stack[-2], list)
        elif opcode == pickle.SETITEM:
            self._require_own(stack[-3], dict)
        else:
            self._require_own(self.metastack[-1][-1], _FILLED_BY[opcode])


def _checked(opcode: bytes) -> Callable[[WeightsUnpickler], None]:
    step = WeightsUnpickler.dispatch[opcode[0]]

    def checked_step(unpickler: WeightsUnpickler) -> None:
        unpickler._check(opcode)
        step(unpickler)

    return checked_step


_CALLS = (pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX)
_CHANGES = (pickle.BUILD, pickle.APPEND, pickle.SETITEM, *_FILLED_BY)
WeightsUnpickler.dispatch.update({opcode[0]: _checked(opcode) for opcode in _REFUSED_OPCODES + _CALLS + _CHANGES})
