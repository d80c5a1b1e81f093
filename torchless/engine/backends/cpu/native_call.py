"""Makes a Python built-in of a kernel. It converts its arguments much faster than ctypes would.

A short kernel runs at once if no queued kernel has any of its buffers. Any other is queued, and the launch returns
before it has run, unless it touches exposed memory, the backlog is too long, or several threads are launching.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable

from torchless.engine.backends.cpu import kernel_queue
from torchless.engine.backends.cpu.host_memory import SharedAddress
from torchless.engine.backends.cpu.threads import ThreadPool
from torchless.engine.codegen import llvm

ENDLESS = 1 << 40  # so much work that the launch always waits for its kernel
_METH_FASTCALL = 0x80
_PLACEHOLDERS = {"q": 0, "f": 1, "d": 1, "P": 2}
_MOST_SEARCHED = 4096  # bytes of the queue
_ROUTINES = {
    "as_integer": "PyLong_AsLongLong",
    "as_float": "PyFloat_AsDouble",
    "occurred": "PyErr_Occurred",
    "bad_argument": "PyErr_BadArgument",
    "to_bool": "PyBool_FromLong",
    "invoke": "PyObject_CallNoArgs",
    "this_thread": "PyThread_get_thread_ident",
    "drop_gil": "PyEval_SaveThread",
    "take_gil": "PyEval_RestoreThread",
}
_FIELDS = dict.fromkeys([*_ROUTINES, "state", "ready", "shared_type"], "ptr")
_FIELDS |= dict.fromkeys(["is_short", "work", "expected", "total"], "i64")

# The function's `self` is a bytes object with cells of 8 bytes: the fields above, of which `expected` counts a call's
# arguments and `total` the cells of a record. Then comes that record. The cell of each argument is a placeholder,
# as in `_PLACEHOLDERS`.
_SOURCE = """
define {abi}ptr @call(ptr %self, ptr %given, i64 %count) {attributes} {{
start:
  %base = getelementptr i8, ptr %self, i64 {payload}
{fields}
{addresses}
  %template = getelementptr i64, ptr %base, i64 {field_count}
  %record = alloca i64, i64 %total
  %fits = icmp eq i64 %count, %expected
  br i1 %fits, label %next, label %refuse
next:
  %at = phi i64 [0, %start], [%after, %put]
  %shares = phi i1 [false, %start], [%shares_now, %put]
  %known_place = getelementptr i64, ptr %template, i64 %at
  %known = load i64, ptr %known_place
  %argument = sub i64 %at, 4
  %is_given = icmp ult i64 %argument, %count
  br i1 %is_given, label %convert, label %put
convert:
  %object_place = getelementptr ptr, ptr %given, i64 %argument
  %object = load ptr, ptr %object_place
  %is_float = icmp eq i64 %known, 1
  br i1 %is_float, label %float, label %integer
float:
  %number = call {abi}double %as_float(ptr %object)
  %bits = bitcast double %number to i64
  br label %put
integer:
  %whole = call {abi}i64 %as_integer(ptr %object)
  %type_place = getelementptr i8, ptr %object, i64 {type_offset}
  %type = load ptr, ptr %type_place
  %is_shared = icmp eq ptr %type, %shared_type
  br label %put
put:
  %value = phi i64 [%known, %next], [%bits, %float], [%whole, %integer]
  %shares_this = phi i1 [false, %next], [false, %float], [%is_shared, %integer]
  %shares_now = or i1 %shares, %shares_this
  %cell = getelementptr i64, ptr %record, i64 %at
  store i64 %value, ptr %cell
  %after = add i64 %at, 1
  %more = icmp ult i64 %after, %total
  br i1 %more, label %next, label %check
check:
  %error = call {abi}ptr %occurred()
  %sound = icmp eq ptr %error, null
  br i1 %sound, label %choose, label %fail
choose:
  %reached = load atomic i64, ptr %done acquire, align 8
  %due = load atomic i64, ptr %deferred_end monotonic, align 8
  %is_idle = icmp uge i64 %reached, %due
  %short = icmp ne i64 %is_short, 0
  %at_once = and i1 %is_idle, %short
  br i1 %at_once, label %here, label %consider
consider:
  %is_private = xor i1 %shares_now, true
  %queued = sub i64 %due, %reached
  %oldest = and i64 %reached, {mask}
  %newest = add i64 %oldest, %queued
  %is_straight = icmp ule i64 %newest, {mask}
  %is_few = icmp ule i64 %queued, {most_searched}
  %is_searchable = and i1 %is_straight, %is_few
  %is_eligible = and i1 %short, %is_private
  %searches = and i1 %is_searchable, %is_eligible
  br i1 %searches, label %search, label %prepare
search:
  %above = phi i64 [%newest, %consider], [%below, %searched]
  %below = sub i64 %above, 8
  %queued_place = getelementptr i8, ptr %ring, i64 %below
  %queued_cell = load volatile i64, ptr %queued_place
  br label %compare
compare:
  %which = phi i64 [4, %search], [%following, %differs]
  %kind_place = getelementptr i64, ptr %template, i64 %which
  %kind = load i64, ptr %kind_place
  %own_place = getelementptr i64, ptr %record, i64 %which
  %own = load i64, ptr %own_place
  %is_buffer = icmp eq i64 %kind, 2
  %is_equal = icmp eq i64 %own, %queued_cell
  %conflicts = and i1 %is_buffer, %is_equal
  br i1 %conflicts, label %prepare, label %differs
differs:
  %following = add i64 %which, 1
  %compared = sub i64 %following, 4
  %has_more = icmp ult i64 %compared, %count
  br i1 %has_more, label %compare, label %searched
searched:
  %has_older = icmp ugt i64 %below, %oldest
  br i1 %has_older, label %search, label %here
here:
  %head = load {{ptr, i64}}, ptr %record
  %kernel = extractvalue {{ptr, i64}} %head, 0
  %items = extractvalue {{ptr, i64}} %head, 1
  %arguments = getelementptr i64, ptr %record, i64 4
  call {abi}void %kernel(ptr %arguments, i64 0, i64 %items)
  br label %return
prepare:
  %flag = load i64, ptr %needs_wakeup
  %is_ready = icmp eq i64 %flag, 0
  br i1 %is_ready, label %decide, label %wake
wake:
  %none = call {abi}ptr %invoke(ptr %ready)
  %woke = icmp ne ptr %none, null
  br i1 %woke, label %decide, label %fail
decide:
  %routine = load ptr, ptr %pool
  %thread = call {abi}i32 %this_thread()
  %before = load i32, ptr %last_thread
  store i32 %thread, ptr %last_thread
  %is_same = icmp eq i32 %thread, %before
  %is_first = icmp eq i32 %before, 0
  %is_only = or i1 %is_same, %is_first
  %cooldown_before = load i64, ptr %cooldown
  %cooldown_less = call i64 @llvm.usub.sat.i64(i64 %cooldown_before, i64 1)
  %cooldown_now = select i1 %is_only, i64 %cooldown_less, i64 {cooldown}
  store i64 %cooldown_now, ptr %cooldown
  %is_cool = icmp eq i64 %cooldown_now, 0
  %earlier = load i64, ptr %backlog
  %waiting = select i1 %is_idle, i64 0, i64 %earlier
  %with_this = add i64 %waiting, %work
  %allowed = load i64, ptr %max_backlog
  %is_light = icmp ult i64 %with_this, %allowed
  %last = load atomic i64, ptr %added monotonic, align 8
  %bytes = sub i64 %last, %reached
  %has_room = icmp ult i64 %bytes, {longest}
  %may = and i1 %is_private, %is_cool
  %can = and i1 %is_light, %has_room
  %defers = and i1 %may, %can
  br i1 %defers, label %defer, label %run
defer:
  store i64 %with_this, ptr %backlog
  %answer = call {abi}i64 %routine(ptr %state, ptr %record, i64 {defer})
  %is_deferred = icmp ne i64 %answer, 0
  br i1 %is_deferred, label %return, label %run
run:
  %saved = call {abi}ptr %drop_gil()
  call {abi}i64 %routine(ptr %state, ptr %record, i64 {run})
  call {abi}void %take_gil(ptr %saved)
  br label %return
return:
  %result = call {abi}ptr %to_bool(i64 0)
  ret ptr %result
refuse:
  call {abi}i32 %bad_argument()
  br label %fail
fail:
  ret ptr null
}}
"""
_FIELD = "  %{0}.cell = getelementptr i64, ptr %base, i64 {2}\n  %{0} = load {1}, ptr %{0}.cell"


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
def _common(load: Callable[[str], int], pool: ThreadPool) -> tuple[int, bytes]:
    """The address of the method's definition, and the fields that all kernels have in common."""
    source = _SOURCE.format(
        abi=llvm.ABI,
        attributes=llvm.ATTRIBUTES,
        payload=bytes.__basicsize__ - 1,
        type_offset=object.__basicsize__ - 8,
        fields="\n".join(_FIELD.format(name, kind, at) for at, (name, kind) in enumerate(_FIELDS.items())),
        field_count=len(_FIELDS),
        addresses=kernel_queue.ADDRESSES,
        longest=kernel_queue.LONGEST,
        mask=kernel_queue.RING - 1,
        most_searched=_MOST_SEARCHED,
        cooldown=256,
        defer=kernel_queue.DEFER,
        run=kernel_queue.RUN,
    )
    definition, ready = _MethodDefinition(b"kernel", load(source), _METH_FASTCALL, None), pool.ready
    llvm.keep_forever((definition, ready))
    routines = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _ROUTINES.values()]
    fields = *routines, pool.state, id(ready), id(SharedAddress)
    return ctypes.addressof(definition), struct.pack(f"{len(fields)}P", *fields)


def builtin(
    load: Callable[[str], int], pool: ThreadPool, head: bytes, letters: str, fixed: bytes, work: int, is_short: bool
) -> Callable[..., None]:
    """Its record is `head`, the arguments that `letters` describes, and `fixed`."""
    definition, common = _common(load, pool)
    record = head + struct.pack(f"{len(letters)}q", *map(_PLACEHOLDERS.get, letters)) + fixed
    assert len(record) <= kernel_queue.LONGEST
    specific = struct.pack("4q", is_short, min(work, ENDLESS), len(letters), len(record) // 8)
    return _new_function(definition, common + specific + record, None)
