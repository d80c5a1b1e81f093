"""Runs a guard's instructions as native code, in a quarter of the time that Python takes.

An instruction fetches one object, checks it, and may store it in a list of values, from which later ones fetch its
parts. The interpreter holds the GIL. It calls CPython's API, and itself reads only what its macros do: an object's
type, size and slots, and the items of a list or a tuple. An object is borrowed only while no Python can run.
"""

import array
import ctypes
import enum
import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from torchless.capture.guards.object_kinds import MISSING, same_value
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.codegen import llvm

RACES = (LookupError, RuntimeError, AttributeError, TypeError, ValueError)
"""What reading an object may raise once it has changed, or while another thread changes it."""


class Fetch(enum.IntEnum):
    """How an instruction gets its object, from the value at its source and from its operand."""

    ENTRY = 0  # the value at this position of the open dictionary, whose keys up to there are compared
    SLOT = 1  # at this offset of the source, whose type has been checked. None if it is unset
    SOURCE = 2
    ITEM = 3  # at this position of the open collection
    GLOBAL = 4  # the operand is a dictionary and a key
    ATTRIBUTE = 5
    CALL = 6
    OPERAND = 7


class Check(enum.IntEnum):
    """What it then requires of the object, given what is expected."""

    NOTHING = 0
    CONSTANT = 1  # by identity, or else by `same_value`
    EMPTY = 2  # a dictionary of this class
    TYPE = 3
    KEYS = 4  # a dictionary with as many keys as this tuple. It becomes the open one
    ITEMS = 5  # a collection of this length. It becomes the open one
    LENGTH = 6
    EQUAL = 7


WORDS = 3
"""Of an instruction. The first is made of the fields below, and the others are its operand and what it expects."""
CHECK_SHIFT, STORES, SOURCE_SHIFT, TARGET_SHIFT = 4, 1 << 7, 8, 36

_ROUTINES = {
    "retain": "Py_IncRef",
    "release": "Py_DecRef",
    "next_entry": "PyDict_Next",
    "dict_size": "PyDict_Size",
    "look_up": "PyDict_GetItem",
    "attribute": "PyObject_GetAttr",
    "invoke": "PyObject_CallFunctionObjArgs",
    "length": "PyObject_Size",
    "compare": "PyObject_RichCompareBool",
    "to_tuple": "PySequence_Tuple",
    "occurred": "PyErr_Occurred",
    "matches": "PyErr_ExceptionMatches",
    "clear": "PyErr_Clear",
}
_OBJECTS = {"missing": MISSING, "same": same_value, "none": None, "true": True, "text": str, "races": RACES}
_HEAD = object.__basicsize__  # bytes. An object's type comes last in these, and its size first after them
_PY_EQ = 2

_SOURCE = """
define {abi}i64 @run(ptr %code, i64 %count, ptr %list, ptr %table) {attributes} "no-jump-tables"="true" {{
start:
{table}
  %open = alloca ptr
  %keys = alloca ptr
  %passed = alloca i64
  %cursor = alloca i64
  %key.out = alloca ptr
  %value.out = alloca ptr
  store ptr null, ptr %open
  %values.at = getelementptr i8, ptr %list, i64 {list_items}
  %values = load ptr, ptr %values.at
  br label %decode
decode:
  %at = phi i64 [0, %start], [%after, %advance]
  %word.at = getelementptr [{words} x i64], ptr %code, i64 %at, i64 0
  %operand.at = getelementptr i64, ptr %word.at, i64 1
  %expected.at = getelementptr i64, ptr %word.at, i64 2
  %word = load i64, ptr %word.at
  %number = load i64, ptr %operand.at
  %operand = inttoptr i64 %number to ptr
  %size = load i64, ptr %expected.at
  %expected = inttoptr i64 %size to ptr
  %source.wide = lshr i64 %word, {source_shift}
  %source.index = and i64 %source.wide, {source_mask}
  %source.at = getelementptr ptr, ptr %values, i64 %source.index
  %source = load ptr, ptr %source.at
  %fetch = and i64 %word, 7
  switch i64 %fetch, label %checking [
    i64 {ENTRY}, label %entry  i64 {SLOT}, label %slot  i64 {SOURCE}, label %itself  i64 {ITEM}, label %item
    i64 {GLOBAL}, label %global  i64 {ATTRIBUTE}, label %named  i64 {CALL}, label %called]

entry:
  %dict = load ptr, ptr %open
  %found = call {abi}i32 %next_entry(ptr %dict, ptr %cursor, ptr %key.out, ptr %value.out)
  %has_entry = icmp ne i32 %found, 0
  br i1 %has_entry, label %entry.key, label %fail
entry.key:
  %position = load i64, ptr %passed
  %position.next = add i64 %position, 1
  store i64 %position.next, ptr %passed
  %key.row = load ptr, ptr %keys
  %wanted.at = getelementptr ptr, ptr %key.row, i64 %position
  %wanted = load ptr, ptr %wanted.at
  %key = load ptr, ptr %key.out
  %is_key = icmp eq ptr %key, %wanted
  br i1 %is_key, label %entry.known, label %entry.types
entry.types:
  %key.type.at = getelementptr i8, ptr %key, i64 {type}
  %key.type = load ptr, ptr %key.type.at
  %wanted.type.at = getelementptr i8, ptr %wanted, i64 {type}
  %wanted.type = load ptr, ptr %wanted.type.at
  %key.is_text = icmp eq ptr %key.type, %text
  %wanted.is_text = icmp eq ptr %wanted.type, %text
  %are_text = and i1 %key.is_text, %wanted.is_text
  br i1 %are_text, label %entry.text, label %fail
entry.text:
  %text.verdict = call {abi}i32 %compare(ptr %key, ptr %wanted, i32 {eq})
  %is_same_text = icmp eq i32 %text.verdict, 1
  br i1 %is_same_text, label %entry.known, label %fail
entry.known:
  %entry.value = load ptr, ptr %value.out
  %has_arrived = icmp sge i64 %position, %number
  br i1 %has_arrived, label %checking, label %entry
slot:
  %slot.at = getelementptr i8, ptr %source, i64 %number
  %slot.value = load ptr, ptr %slot.at
  br label %optional
itself:
  br label %checking
item:
  %tuple = load ptr, ptr %open
  %item.row = getelementptr i8, ptr %tuple, i64 {tuple_items}
  %item.at = getelementptr ptr, ptr %item.row, i64 %number
  %item.value = load ptr, ptr %item.at
  br label %checking
global:
  %scope.at = getelementptr i8, ptr %operand, i64 {tuple_items}
  %name.at = getelementptr ptr, ptr %scope.at, i64 1
  %scope = load ptr, ptr %scope.at
  %name = load ptr, ptr %name.at
  %global.value = call {abi}ptr %look_up(ptr %scope, ptr %name)
  br label %optional
optional:
  %maybe = phi ptr [%slot.value, %slot], [%global.value, %global]
  %default = phi ptr [%none, %slot], [%missing, %global]
  %is_absent = icmp eq ptr %maybe, null
  %optional.value = select i1 %is_absent, ptr %default, ptr %maybe
  br label %checking
named:
  %named.value = call {abi}ptr %attribute(ptr %source, ptr %operand)
  br label %fresh
called:
  %called.value = call {abi}ptr (ptr, ...) %invoke(ptr %operand, ptr %source, ptr null)
  br label %fresh
fresh:
  %fresh.value = phi ptr [%named.value, %named], [%called.value, %called]
  %has_raised = icmp eq ptr %fresh.value, null
  br i1 %has_raised, label %fail, label %checking

checking:
  %x = phi ptr [%operand, %decode], [%entry.value, %entry.known], [%source, %itself], [%item.value, %item],
    [%optional.value, %optional], [%fresh.value, %fresh]
  %is_owned = phi i1 [false, %decode], [false, %entry.known], [false, %itself], [false, %item], [false, %optional],
    [true, %fresh]
  %type.at = getelementptr i8, ptr %x, i64 {type}
  %size.at = getelementptr i8, ptr %x, i64 {head}
  %check.wide = lshr i64 %word, {check_shift}
  %check = and i64 %check.wide, 7
  switch i64 %check, label %own [
    i64 {NOTHING}, label %checked  i64 {CONSTANT}, label %constant  i64 {EMPTY}, label %empty  i64 {TYPE}, label %typed]
constant:
  %is_identical = icmp eq ptr %x, %expected
  br i1 %is_identical, label %checked, label %own
empty:
  %empty.type = load ptr, ptr %type.at
  %is_table = icmp eq ptr %empty.type, %expected
  br i1 %is_table, label %empty.size, label %checked
empty.size:
  %used = load i64, ptr %size.at
  %is_empty = icmp eq i64 %used, 0
  br label %checked
typed:
  %typed.type = load ptr, ptr %type.at
  %is_typed = icmp eq ptr %typed.type, %expected
  br label %checked

own:
  br i1 %is_owned, label %calling, label %own.retain
own.retain:
  call {abi}void %retain(ptr %x)
  br label %calling
calling:
  switch i64 %check, label %equal [
    i64 {CONSTANT}, label %alike  i64 {KEYS}, label %keyed  i64 {ITEMS}, label %listed  i64 {LENGTH}, label %measured]
alike:
  %answer = call {abi}ptr (ptr, ...) %invoke(ptr %same, ptr %x, ptr %expected, ptr null)
  %is_alike = icmp eq ptr %answer, %true
  call {abi}void %release(ptr %answer)
  br label %checked
keyed:
  %before.dict = load ptr, ptr %open
  call {abi}void %release(ptr %before.dict)
  call {abi}void %retain(ptr %x)
  store ptr %x, ptr %open
  store i64 0, ptr %passed
  store i64 0, ptr %cursor
  %first_key = getelementptr i8, ptr %expected, i64 {tuple_items}
  store ptr %first_key, ptr %keys
  %key_count.at = getelementptr i8, ptr %expected, i64 {head}
  %key_count = load i64, ptr %key_count.at
  %entries = call {abi}i64 %dict_size(ptr %x)
  %has_keys = icmp eq i64 %entries, %key_count
  br label %checked
listed:
  %before.items = load ptr, ptr %open
  call {abi}void %release(ptr %before.items)
  %items = call {abi}ptr %to_tuple(ptr %x)
  store ptr %items, ptr %open
  %is_unlisted = icmp eq ptr %items, null
  br i1 %is_unlisted, label %checked, label %listed.size
listed.size:
  %item_count.at = getelementptr i8, ptr %items, i64 {head}
  %item_count = load i64, ptr %item_count.at
  %has_items = icmp eq i64 %item_count, %size
  br label %checked
measured:
  %measure = call {abi}i64 %length(ptr %x)
  %has_length = icmp eq i64 %measure, %size
  br label %checked
equal:
  %verdict = call {abi}i32 %compare(ptr %x, ptr %expected, i32 {eq})
  %is_equal = icmp eq i32 %verdict, 1
  br label %checked

checked:
  %holds = phi i1 [true, %checking], [true, %constant], [false, %empty], [%is_empty, %empty.size], [%is_typed, %typed],
    [%is_alike, %alike], [%has_keys, %keyed], [false, %listed], [%has_items, %listed.size], [%has_length, %measured],
    [%is_equal, %equal]
  %owns = phi i1 [%is_owned, %checking], [%is_owned, %constant], [%is_owned, %empty], [%is_owned, %empty.size],
    [%is_owned, %typed], [true, %alike], [true, %keyed], [true, %listed], [true, %listed.size], [true, %measured],
    [true, %equal]
  %store_bit = and i64 %word, {stores}
  %stores = icmp ne i64 %store_bit, 0
  br i1 %stores, label %storing, label %dropping
storing:
  br i1 %owns, label %put, label %put.retain
put.retain:
  call {abi}void %retain(ptr %x)
  br label %put
put:
  %target = lshr i64 %word, {target_shift}
  %target.at = getelementptr ptr, ptr %values, i64 %target
  %replaced = load ptr, ptr %target.at
  store ptr %x, ptr %target.at
  call {abi}void %release(ptr %replaced)
  br label %judge
dropping:
  br i1 %owns, label %drop, label %judge
drop:
  call {abi}void %release(ptr %x)
  br label %judge
judge:
  br i1 %holds, label %advance, label %fail
advance:
  %after = add i64 %at, 1
  %more = icmp ult i64 %after, %count
  br i1 %more, label %decode, label %end

fail:
  %error = call {abi}ptr %occurred()
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %fail.error, label %end
fail.error:
  %race = call {abi}i32 %matches(ptr %races)
  %is_race = icmp ne i32 %race, 0
  br i1 %is_race, label %fail.clear, label %end
fail.clear:
  call {abi}void %clear()
  br label %end
end:
  %reached = phi i64 [%after, %advance], [%at, %fail], [%at, %fail.error], [%at, %fail.clear]
  %last = load ptr, ptr %open
  call {abi}void %release(ptr %last)
  ret i64 %reached
}}
"""
_FIELD = "  %{0}.cell = getelementptr ptr, ptr %table, i64 {1}\n  %{0} = load ptr, ptr %{0}.cell"
_Native = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)


@functools.cache
def _loaded() -> tuple[Callable[..., int], bytes]:
    source = _SOURCE.format(
        abi=llvm.ABI,
        attributes=llvm.ATTRIBUTES,
        table="\n".join(_FIELD.format(name, at) for at, name in enumerate([*_ROUTINES, *_OBJECTS])),
        head=_HEAD,
        type=_HEAD - 8,
        list_items=_HEAD + 8,
        tuple_items=tuple.__basicsize__,
        eq=_PY_EQ,
        words=WORDS,
        check_shift=CHECK_SHIFT,
        stores=STORES,
        source_shift=SOURCE_SHIFT,
        source_mask=(1 << TARGET_SHIFT - SOURCE_SHIFT) - 1,
        target_shift=TARGET_SHIFT,
        **{each.name: each.value for each in (*Fetch, *Check)},
    )
    routines = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _ROUTINES.values()]
    addresses = *routines, *map(id, _OBJECTS.values())
    return _Native(host.load_source(source)), struct.pack(f"{len(addresses)}P", *addresses)


def run(code: "array.array[int]", values: list[Any]) -> int:
    """Returns how many of the instructions passed. The caller keeps alive the objects whose addresses they hold."""
    native, table = _loaded()
    return native(code.buffer_info()[0], len(code) // WORDS, values, table)


def offsets(sample: Any, names: Iterable[str]) -> dict[str, int]:
    """Where its class's instances keep these attributes, each of which has a value of its own in the sample."""
    words = list((ctypes.c_size_t * (type(sample).__basicsize__ // 8)).from_address(id(sample)))
    return {name: 8 * words.index(id(getattr(sample, name))) for name in names}


def addresses(values: list[Any], places: np.ndarray) -> bytes:
    """The `id` of the value at each place, read without touching the objects."""
    items = ctypes.c_size_t.from_address(id(values) + _HEAD + 8).value
    return np.frombuffer(ctypes.string_at(items, 8 * len(values)), np.uintp).take(places).tobytes()
