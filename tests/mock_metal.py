"""A mock of Apple's Objective-C runtime and Metal, under tinygrad's own Metal classes. It is not a GPU.

Buffers are ordinary memory. Kernels are neither compiled nor run. Objects count their references by Cocoa's rules,
and a message to one that is gone is a fault.
"""

import collections
import ctypes
import dataclasses
import importlib
import itertools
from unittest import mock

from tinygrad.device import Compiler

_OWNED = {
    "new",
    "newCommandQueueWithMaxCommandBufferCount:",
    "newSharedEvent",
    "newLibraryWithData:error:",
    "newFunctionWithName:",
    "newComputePipelineStateWithDescriptor:options:reflection:error:",
}
_AUTORELEASED = {"commandBuffer", "computeCommandEncoder", "stringWithUTF8String:", "name"}
_FIGURES = {
    "supportsFamily:": True,
    "UTF8String": b"Mock of an M4",
    "recommendedMaxWorkingSetSize": 1 << 34,
    "maxTotalThreadsPerThreadgroup": 1024,
    "GPUStartTime": 0.0,
    "GPUEndTime": 0.0,
    "error": None,
}


@dataclasses.dataclass
class Object:
    maker: str
    references: int = 1
    memory: object = None


objects, faults, messages = {}, [], collections.Counter()
_pools, _addresses = [[]], itertools.count(16, 16)


def _made(maker, memory=None):
    objects[address := next(_addresses)] = Object(maker, memory=memory)
    return address


def _send(target, selector, *arguments):
    if (address := getattr(target, "value", target)) is None:
        return None
    if address not in objects:
        return faults.append(f"{selector} was sent to an object that is gone")
    messages[selector] += 1
    if selector in ("retain", "release"):
        objects[address].references += 1 if selector == "retain" else -1
        if not objects[address].references:
            del objects[address]
        return address
    if selector in _AUTORELEASED:
        _pools[-1].append(_made(selector))
        return _pools[-1][-1]
    if selector == "newBufferWithLength:options:":
        return _made(selector, ctypes.create_string_buffer(arguments[0]))
    if selector == "contents":
        return ctypes.addressof(objects[address].memory)
    return _made(selector) if selector in _OWNED else _FIGURES.get(selector)


def push_pool():
    _pools.append([])
    return len(_pools) - 1


def drain_pool(depth):
    while len(_pools) > depth:
        for address in _pools.pop():
            _send(address, "release")


class _Function:
    restype = argtypes = None

    def __init__(self, body):
        self._body = body

    def __call__(self, *arguments):
        result = self._body(*arguments)
        is_object = isinstance(self.restype, type) and ctypes.c_void_p in self.restype.__mro__[1:]
        return self.restype(result) if is_object else result


class _Library:
    def __init__(self, path):
        self.sel_registerName = lambda name: name.decode()
        self.objc_getClass = _Function(lambda name: _made("class"))
        self.dispatch_data_create = _Function(lambda *arguments: _made("data"))

    def __getitem__(self, name):
        functions = {
            "objc_msgSend": _send,
            "objc_autoreleasePoolPush": push_pool,
            "objc_autoreleasePoolPop": drain_pool,
        }
        return _Function(functions[name])


def install():
    """Call it before `cuda` is first used."""
    importlib.import_module("tinygrad.runtime.autogen.llvm")
    with mock.patch("ctypes.CDLL", _Library):
        importlib.import_module("tinygrad.runtime.support.objc")
    metal = importlib.import_module("tinygrad.runtime.autogen.metal")
    metal.MTLCreateSystemDefaultDevice = lambda: metal.MTLDevice(_made("device"))
    with mock.patch("tinygrad.runtime.support.c.DLL"):
        importlib.import_module("tinygrad.runtime.ops_metal").MetalCompiler = Compiler
