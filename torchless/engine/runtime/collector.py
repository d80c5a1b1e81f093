"""Base classes that decide whether Python's cycle collector may take an object for garbage.

The collector clears the weak references to all of a dead cycle and runs its finalizers in any order, while one of them
may still use the rest or bring it back to life. An object that it leaves alone ends with its last reference instead.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from torchless.engine.codegen.llvm import keep_forever

_PY_TP_IS_GC, _PY_TPFLAGS_BASETYPE = 61, 1 << 10  # from the stable ABI


class _Slot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("pfunc", ctypes.c_void_p))


class _Spec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


def _base(name: str, is_collectible: Any) -> Any:
    """Only the C API can set `tp_is_gc`. Unlike untracking each instance, that costs nothing when one is made."""
    slots = (_Slot * 2)(_Slot(_PY_TP_IS_GC, ctypes.cast(is_collectible, ctypes.c_void_p)))
    keep_forever(spec := _Spec(f"{__name__}.{name}".encode(), 0, 0, _PY_TPFLAGS_BASETYPE, slots))
    from_spec = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Spec))(("PyType_FromSpec", ctypes.pythonapi))
    return from_spec(spec)


if TYPE_CHECKING:

    class Uncollected:
        """Its instances must be part of no cycle, and their classes define neither `__bool__` nor `__len__`."""

    class Collected:
        """Undoes `Uncollected` for a subclass that lists it first."""

else:
    # An instance is always true, so these two functions answer no and yes.
    Uncollected = _base("Uncollected", ctypes.pythonapi.PyObject_Not)
    Collected = _base("Collected", ctypes.pythonapi.PyObject_IsTrue)
