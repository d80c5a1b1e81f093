"""Makes a Python built-in of a short kernel. It converts its own arguments, far sooner than ctypes would."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable

from torchless.engine.codegen import llvm

_METH_FASTCALL = 0x80
_HELPERS = ("PyLong_AsLongLong", "PyFloat_AsDouble", "PyErr_Occurred", "PyErr_BadArgument", "PyBool_FromLong")

# The function's `self` is a bytes object with cells of 8 bytes: the helpers above, the kernel, its items, how many
# arguments a call has and how many the kernel has. Then comes a cell for each of the latter, which for one that
# the call gives says whether it is a float, and for the others is the value.
_SOURCE = """
define {abi}ptr @call(ptr %self, ptr %given, i64 %count) {attributes} {{
start:
  %base = getelementptr i8, ptr %self, i64 {payload}
  %head = load {head}, ptr %base
  %as_integer = extractvalue {head} %head, 0
  %as_float = extractvalue {head} %head, 1
  %occurred = extractvalue {head} %head, 2
  %complain = extractvalue {head} %head, 3
  %to_bool = extractvalue {head} %head, 4
  %kernel = extractvalue {head} %head, 5
  %items = extractvalue {head} %head, 6
  %expected = extractvalue {head} %head, 7
  %total = extractvalue {head} %head, 8
  %template = getelementptr {head}, ptr %base, i64 1
  %cells = alloca i64, i64 {most}
  %fits = icmp eq i64 %count, %expected
  br i1 %fits, label %next, label %refuse
next:
  %at = phi i64 [0, %start], [%after, %put]
  %known_place = getelementptr i64, ptr %template, i64 %at
  %known = load i64, ptr %known_place
  %is_given = icmp ult i64 %at, %count
  br i1 %is_given, label %convert, label %put
convert:
  %object_place = getelementptr ptr, ptr %given, i64 %at
  %object = load ptr, ptr %object_place
  %is_float = icmp ne i64 %known, 0
  br i1 %is_float, label %float, label %integer
float:
  %number = call {abi}double %as_float(ptr %object)
  %bits = bitcast double %number to i64
  br label %put
integer:
  %whole = call {abi}i64 %as_integer(ptr %object)
  br label %put
put:
  %value = phi i64 [%known, %next], [%bits, %float], [%whole, %integer]
  %cell = getelementptr i64, ptr %cells, i64 %at
  store i64 %value, ptr %cell
  %after = add i64 %at, 1
  %more = icmp ult i64 %after, %total
  br i1 %more, label %next, label %check
check:
  %error = call {abi}ptr %occurred()
  %sound = icmp eq ptr %error, null
  br i1 %sound, label %run, label %fail
run:
  call {abi}void %kernel(ptr %cells, i64 0, i64 %items)
  %result = call {abi}ptr %to_bool(i64 0)
  ret ptr %result
refuse:
  call {abi}i32 %complain()
  br label %fail
fail:
  ret ptr null
}}
"""
MOST_CELLS = 256


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _shared(load: Callable[[str], int]) -> tuple[int, bytes]:
    """The address of the method's definition, and those of the helpers."""
    source = _SOURCE.format(
        abi=llvm.ABI,
        attributes=llvm.ATTRIBUTES,
        payload=bytes.__basicsize__ - 1,
        head="{ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, i64}",
        most=MOST_CELLS,
    )
    definition = _MethodDefinition(b"kernel", load(source), _METH_FASTCALL, None)
    llvm.keep_forever(definition)
    helpers = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _HELPERS]
    return ctypes.addressof(definition), struct.pack(f"{len(helpers)}P", *helpers)


def builtin(load: Callable[[str], int], kernel: int, items: int, letters: str, fixed: bytes) -> Callable[..., None]:
    """Runs all of a kernel's items while it keeps the GIL. `fixed` follows the arguments that `letters` describes."""
    definition, helpers = _shared(load)
    counts = items, len(letters), len(letters) + len(fixed) // 8
    cells = struct.pack(f"P{3 + len(letters)}q", kernel, *counts, *[letter in "fd" for letter in letters])
    return _new_function(definition, helpers + cells + fixed, None)
