"""The two sides of the `expect` fixture, and the files between them: JSON, with one line per test."""

import base64
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

from torchless.closeness import default_tolerances, dtype_name, mismatch, to_array
from torchless.errors import UnsupportedError

FOLDER = Path(__file__).parent / "recordings"


class Recordings:
    def __init__(self):
        self.modules = {}

    def of_module(self, item):
        path = FOLDER / f"{item.path.stem}.json"
        if path not in self.modules:
            self.modules[path] = json.loads(path.read_text()) if path.exists() else {}
        return self.modules[path]

    def keep_only(self, items):
        """Drop the entries of tests that their modules no longer have."""
        current = {(item.path.stem, key_of(item)) for item in items}
        for item in items:
            self.of_module(item)
        for path, tests in self.modules.items():
            self.modules[path] = {key: values for key, values in tests.items() if (path.stem, key) in current}

    def save(self):
        FOLDER.mkdir(exist_ok=True)
        for path, tests in self.modules.items():
            lines = [f"{json.dumps(key)}:{json.dumps(tests[key], separators=(',', ':'))}" for key in sorted(tests)]
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def key_of(item):
    return item.nodeid.partition("::")[2].replace("on_cuda", "on_cpu")


def pack(array):
    return [array.dtype.str, base64.b85encode(zlib.compress(array.tobytes(), 9)).decode()]


def unpack(packed):
    return np.frombuffer(zlib.decompress(base64.b85decode(packed[1])), packed[0])


def strides_of(tensor):
    """Those that have a say in where an element lies."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1 and tensor.numel()]


def encode(value):
    """A value as JSON. Every dictionary in the result is tagged by its first key."""
    import torch

    if isinstance(value, torch.Tensor):
        values = None if value.device.type == "meta" else pack(to_array(value))
        encoded = {"tensor": dtype_name(value.dtype), "shape": list(value.shape), "values": values}
        return encoded | {"strides": strides_of(value), "grad": value.requires_grad, "device": value.device.type}
    if isinstance(value, np.ndarray):
        return {"array": value.dtype.name, "shape": list(value.shape), "values": pack(value)}
    if isinstance(value, np.generic):
        return encode(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, Mapping):
        return {"mapping": {str(key): encode(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(repr, value))}
    if isinstance(value, bytes | torch.dtype | torch.device):
        return {"repr": repr(value)}
    raise TypeError(f"expect() cannot record a {type(value).__name__}")


def differences(actual, recorded, where="value", *, rtol=None, atol=None, device="cpu", strides=True):
    """Messages for the places at which two encoded values differ. What was recorded on the CPU must be on `device`."""

    def numeric(ours, theirs, dtype):
        default_rtol, default_atol = default_tolerances(dtype)
        found = mismatch(ours, theirs, default_rtol if rtol is None else rtol, default_atol if atol is None else atol)
        if found:
            yield f"{where}: {found}\ngot:\n{ours}\nPyTorch gave:\n{theirs}"

    def nested(pairs):
        for key, ours, theirs in pairs:
            yield from differences(
                ours, theirs, f"{where}[{key!r}]", rtol=rtol, atol=atol, device=device, strides=strides
            )

    match actual, recorded:
        case {"values": ours, **kind}, {"values": theirs, **wanted}:
            if wanted.get("device") == "cpu":
                wanted["device"] = device
            if not strides and "strides" in kind:
                wanted["strides"] = kind["strides"]
            if kind != wanted:
                yield f"{where}: got {kind}, PyTorch gave {wanted}"
            elif theirs is not None:
                dtype, shape, *_ = kind.values()
                yield from numeric(unpack(ours).reshape(shape), unpack(theirs).reshape(shape), dtype)
        case float(), float():  # most come from a float32 tensor's item()
            yield from numeric(np.array(actual), np.array(recorded), "float32")
        case ({"complex": ours}, {"complex": theirs}) | (list(ours), list(theirs)) if len(ours) == len(theirs):
            yield from nested(zip(range(len(ours)), ours, theirs))
        case {"mapping": ours}, {"mapping": theirs} if ours.keys() == theirs.keys():
            yield from nested((key, ours[key], theirs[key]) for key in ours)
        case _ if actual != recorded or isinstance(actual, bool) != isinstance(recorded, bool):
            yield f"{where}: got {actual!r:.2000}, PyTorch gave {recorded!r:.2000}"
        case int() | float(), _ if isinstance(actual, float) != isinstance(recorded, float):
            yield f"{where}: got {actual!r}, PyTorch gave {recorded!r}"


def name_of(error_type):
    return error_type.__name__.lstrip("_")


class Recorder:
    def __init__(self, recordings, item):
        self.tests, self.key, self.values = recordings.of_module(item), key_of(item), []

    def __call__(self, value, rtol=None, atol=None, *, device=None, strides=True):
        self.values.append(encode(value))

    def raises(self, function):
        with pytest.raises(Exception) as caught:
            function()
        self.values.append({"raises": name_of(caught.type)})

    def finish(self):
        self.tests[self.key] = self.values


class Checker:
    def __init__(self, recordings, item):
        self.recorded, self.calls = recordings.of_module(item).get(key_of(item)), 0
        self.device = item.callspec.params.get("device", "cpu") if hasattr(item, "callspec") else "cpu"

    def _next(self):
        if self.recorded is None or self.calls == len(self.recorded):
            pytest.fail("this call of expect() has no recording: run `make record`")
        self.calls += 1
        return self.recorded[self.calls - 1]

    def __call__(self, value, rtol=None, atol=None, *, device=None, strides=True):
        __tracebackhide__ = True
        options = {"rtol": rtol, "atol": atol, "device": device or self.device, "strides": strides}
        if found := list(differences(encode(value), self._next(), **options)):
            raise AssertionError("\n".join(found[:5]))

    def raises(self, function):
        __tracebackhide__ = True
        wanted = self._next()["raises"]
        try:
            function()
        except Exception as error:
            # An UnsupportedError is a RuntimeError, but not the one that PyTorch raised.
            refused = isinstance(error, UnsupportedError) and wanted != "NotImplementedError"
            if refused or wanted not in map(name_of, type(error).__mro__):
                raise AssertionError(f"raised {error!r}, PyTorch raised {wanted}") from error
        else:
            raise AssertionError(f"raised nothing, PyTorch raised {wanted}")

    def finish(self):
        if self.recorded is not None and self.calls != len(self.recorded):
            pytest.fail(f"expect() was called {self.calls} times, and {len(self.recorded)} times under PyTorch")
