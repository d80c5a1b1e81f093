"""Records the modules and names of real PyTorch, in the format that `torch/_unserved/inventory.py` reads.

PYTHON record_inventory.py                  the release that torchless follows. `make record` runs this
PYTHON record_inventory.py OTHER_PYTHON...  what the PyTorch of each other Python has besides, newest first
"""

import contextlib
import enum
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import textwrap
import typing
import warnings
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import torch

Inventory = dict[str, dict[str, str]]  # module, name, and the entry that describes it

_ROOT = Path(torch.__file__).parent
_FOLDER = Path(__file__).parents[1] / "torchless/facade/_unserved"
# Scripts, test suites, vendored packages, and the depths of the compiler and the exporters.
_LEFT_OUT = re.compile(
    r".*\.(__main__|_?examples?|benchmarks|_?vendor(ed)?)\b|torch\.(ops|classes|_numpy|_native|_C\._VariableFunctions)\b"
    r"|torch\.(testing\._internal|onnx\._internal|_export\.(db|serde)|_dynamo\.(polyfills|repro))\."
    r"|torch\._inductor\.(codegen|kernel|fx_passes|autoheuristic|template_heuristics|heuristics|analysis|runtime\.\w+)\."
)
# What a private module in these merely imports is left out too.
_DEPTHS = re.compile(
    r"torch\.(_inductor|_dynamo|_export|_functorch\.\w+|_higher_order_ops|ao|onnx|fx|export|distributed)\."
)
_CONSTANT = re.compile(r"None|True|False|-?\d[\d.e+-]*|'[\w.:-]{0,40}'")
_ABOUT_THE_BUILD = re.compile(r"HAS_|AVAILABLE|^_?(IS|USE|TEST)_|VERSION|_HOME|_PATH")
_BASES = {*torch.Tensor.__mro__, torch.nn.Module, torch.TypedStorage, torch.distributions.Distribution}


def _is_public(name: str) -> bool:
    return "._" not in f".{name}"


def _is_torch(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "torch"


def _sources() -> list[str]:
    paths = (path.relative_to(_ROOT.parent).with_suffix("") for path in sorted(_ROOT.rglob("*.py")))
    return [".".join(path.parts).removesuffix(".__init__") for path in paths]


def _modules() -> dict[str, ModuleType]:
    for name in _sources():
        if not _LEFT_OUT.match(name):
            with contextlib.suppress(Exception, SystemExit):  # it needs a package or a device that is not here
                importlib.import_module(name)
    found = {name: each for name, each in sys.modules.items() if _is_torch(name) and not _LEFT_OUT.match(name)}
    for name, module in list(found.items()):  # not all of the binary's modules are in sys.modules
        inner = {f"{name}.{key}": each for key, each in list(vars(module).items()) if isinstance(each, ModuleType)}
        found |= {key: each for key, each in inner.items() if each.__name__ == key and not _LEFT_OUT.match(key)}
    return {name: found[name] for name in sorted(found) if name == "torch" or name.rpartition(".")[0] in found}


def _members(module: ModuleType) -> dict[str, object]:
    names = {*dir(module), *vars(module), *getattr(module, "__all__", ())}
    if isinstance(vars(module).get("m"), ModuleType):  # a wrapper, which gives properties to the module `m`
        names = names - {"m"} | set(vars(module.m))
    if module is torch._VF:
        names |= set(dir(torch._C._VariableFunctions))
    members = {}
    for name in sorted(names):
        if name.isidentifier() and not name.startswith("__"):
            with contextlib.suppress(Exception):
                members[name] = getattr(module, name)
    return members


def _settings(module: ModuleType) -> dict[str, str]:
    """The defaults of a module of the compiler's settings."""
    entries, groups = {"patch": ":patch"}, defaultdict(list)
    for key in sorted(module._config):
        value = repr(eval(f"module.{key}")) if key.replace(".", "_").isidentifier() else ""
        group, _, name = key.rpartition(".")
        if not group:
            entries[name] = f":constant({value})" if _CONSTANT.fullmatch(value) else ":value"
        elif "." not in group and _CONSTANT.fullmatch(value):
            groups[group].append(f"{name}={value}")
    return entries | {group: f":settings({','.join(values)})" for group, values in groups.items()}


def _description(name: str, value: object) -> str:
    if type(value) in (bool, int, float, str, type(None)):
        is_constant = name.isupper() and _CONSTANT.fullmatch(repr(value)) and not _ABOUT_THE_BUILD.search(name)
        return f":constant({value!r})" if is_constant else ":value"
    if isinstance(value, typing.TypeVar):
        return ":typevar"
    if not isinstance(value, type):
        is_function = inspect.isroutine(value) or (callable(value) and hasattr(value, "__wrapped__"))
        return "" if is_function else ":value"
    if issubclass(value, BaseException):
        return f":error({next(base for base in value.__mro__ if base.__module__ == 'builtins').__name__})"
    if issubclass(value, enum.Enum) or isinstance(getattr(value, "__members__", None), dict):
        numbers = {name.strip(","): repr(member.value) for name, member in value.__members__.items()}
        pairs = (f"{name}={number}" if _CONSTANT.fullmatch(number) else name for name, number in numbers.items())
        return f":enum({','.join(pairs)})"
    if value in _BASES:
        return f":class({','.join(name for name in dir(value) if not name.startswith('__'))})"
    bases = [base for base in value.__mro__ if _is_torch(base.__module__) and base not in _BASES]
    members = {name for base in bases for name in vars(base) if _is_public(name)}
    if len(members) > 30 or not _is_public(f"{value.__module__}.{name}"):  # then only those that need no instance
        members = {
            name for name in members if isinstance(inspect.getattr_static(value, name), classmethod | staticmethod)
        }
    return f":class({','.join(sorted(members))})" if members else ":class"


def _origin(value: object) -> tuple[str, str] | None:
    """Where a module, a class or a function says that it is defined, if it is found there."""
    if isinstance(value, ModuleType):
        return value.__name__, ""
    with contextlib.suppress(Exception):
        if getattr(sys.modules[value.__module__], value.__name__) is value:
            return value.__module__, value.__name__
    return None


def inventory() -> Inventory:
    modules = _modules()
    settings = {name: _settings(each) for name, each in modules.items() if type(each).__name__.startswith("ConfigM")}
    members = {name: _members(module) for name, module in modules.items() if name not in settings}
    places = defaultdict(list)
    for module, own in members.items():
        for name, value in own.items():
            if not isinstance(value, bool | int | float | str | tuple | typing.TypeVar | None):
                places[id(value)].append((module, name))

    def entry(module: str, name: str, value: object) -> str | None:
        origin, everywhere = _origin(value), places.get(id(value), [(module, name)])
        is_plain_import = _DEPTHS.match(module) and not (_is_public(module) or hasattr(modules[module], "__path__"))
        if origin and not _is_torch(origin[0]) and origin[0] != "builtins":
            is_at_hand = origin[0].partition(".")[0] in {*sys.stdlib_module_names, "numpy"}
            if not (is_at_hand and _is_public(module)):
                return None
        elif isinstance(value, ModuleType):
            if origin[0] == f"{module}.{name}" or origin[0] not in modules:
                return None
        elif origin not in everywhere:
            origin = min(everywhere, key=lambda place: (not _is_public(".".join(place)), len(place[0]), place))
            is_plain_import = False
        if origin == (module, name):
            return _description(name, value)
        if is_plain_import and name not in getattr(modules[module], "__all__", ()):
            return None
        return f"={origin[0]}" + ("" if origin[1] == name else f":{origin[1]}")

    found = {name: {key: key + each for key, each in own.items()} for name, own in settings.items()}
    for module, own in members.items():
        exported = getattr(modules[module], "__all__", ())
        entries = {name: entry(module, name, value) for name, value in own.items()}
        entries |= {
            name: f"={module}.{name}:"
            for name in exported
            if entries.get(name, "") is None and f"{module}.{name}" in modules
        }
        found[module] = {
            name: "*" * (name in exported) + name + each for name, each in entries.items() if each is not None
        }
    # A CPU build lacks the binary's functions for GPUs, which its stubs list.
    for name in re.findall(
        r"^def (_(?:cuda|cudnn|mps|xpu)_\w+)", (_ROOT / "_C/__init__.pyi").read_text(), re.MULTILINE
    ):
        found["torch._C"].setdefault(name, name)
    left_out = (name for name in _sources() if _LEFT_OUT.match(name) and name.rpartition(".")[0] in found)
    return found | {"torch.classes": {}} | {f"!{name}": {} for name in left_out}


def _additions(pythons: list[str]) -> Inventory:
    """A module or a name that only earlier releases have is marked with `~`."""
    known, added = inventory(), defaultdict(dict)
    for python in pythons:
        release, other = json.loads(subprocess.check_output([python, __file__, "--print"]).splitlines()[-1])
        mark = "~" * (torch.__version__ > release)
        for module, entries in other.items():
            if module.startswith("!") or (mark and not _is_public(module) and module.count(".") > 2):
                continue
            if module not in known:
                known[module] = {}
                added[mark + module] = {}
            heading = f"~{module}" if f"~{module}" in added else module
            for name in entries.keys() - known[module].keys():
                if f"{module}.{name}" not in known or not mark:
                    added[heading][name] = mark + entries[name].lstrip("*")
                    known[module][name] = entries[name]
    return added


def _write(name: str, found: Inventory) -> None:
    wrapper = textwrap.TextWrapper(120, break_long_words=False, break_on_hyphens=False)
    paragraphs = (
        "\n".join([module, *wrapper.wrap(" ".join(entry for _, entry in sorted(found[module].items())))])
        for module in sorted(found, key=lambda module: module.lstrip("~!"))
    )
    (_FOLDER / name).write_text("\n\n".join(paragraphs) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["--print"]:
        print("\n" + json.dumps([torch.__version__, inventory()]), flush=True)
        os._exit(0)  # with all of its modules loaded, PyTorch may crash on the way out
    elif sys.argv[1:]:
        _write("other_releases.txt", _additions(sys.argv[1:]))
    else:
        _write("followed_release.txt", inventory())
