"""Answers for a name that the facade lacks: another name of something served, a stand-in, or an error that says why."""

import contextlib
import sys
from collections.abc import Iterable
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch._refusal import is_refusing
from torch._unserved import Fallback, add_fallback, askers, inventory, is_ours, policy, program_frame, swallowed
from torch._unserved.stand_ins import stand_in
from torchless.engine.signals import import_whole

_made: dict[tuple[str, str], Any] = {}  # by home, so that all the names of an object give the same one


def attribute(module: ModuleType, name: str, asker: FrameType) -> Any:
    owner, full_name = module.__name__, f"{module.__name__}.{name}"
    entry = inventory.entries(owner).get(name)
    if entry is None and not (inventory.has_module(full_name) or inventory.is_left_out(full_name)):
        advice = ". If it is an op of PyTorch's, torchless.register_op can add it" * policy.holds_ops(full_name)
        raise AttributeError(f"module {owner!r} has no attribute {name!r}{advice}", name=name, obj=module)
    is_former = entry.is_former if entry else inventory.is_former_module(full_name)
    if reason := _why_absent(full_name, is_former, asker):
        if askers.is_taking_from_module(asker):  # Python would put its own words in place of an AttributeError's
            raise swallowed.noted(ImportError(f"cannot import name {name!r} from {owner!r}: {reason}", name=owner))
        raise swallowed.noted(AttributeError(f"module {owner!r} has no attribute {name!r}: {reason}"))
    if entry is None:
        return import_whole(full_name)
    value = _object(entry.home, full_name)
    if not is_refusing(value):  # a stand-in stays out of `dir` and `vars`, where programs look for what they can use
        vars(module)[name] = value
    return value


def _why_absent(name: str, is_former: bool, asker: FrameType) -> str | None:
    asker = program_frame(asker)
    if program := policy.withheld_for(name):
        return f"PyTorch has {name} and torchless does not. It is left out because {program} would take it to work."
    if inventory.is_left_out(name):
        return f"PyTorch has {name} and torchless does not."
    if (is_former or "._" in name) and not is_ours(asker) and askers.is_probing(asker):
        return f"PyTorch {'had' if is_former else 'has'} {name} and torchless does not."
    return None


def _object(home: tuple[str, str], shown: str) -> Any:
    module, name = home
    if module.partition(".")[0] != "torch":
        with contextlib.suppress(ImportError, AttributeError):  # another Python or numpy may lack it
            return getattr(import_whole(module), name) if name else import_whole(module)
    elif not name and inventory.has_module(module):
        return import_whole(module)
    if home not in _made:
        entry = inventory.entries(module).get(name) or inventory.Entry(home, "value", "", False, False)
        if entry.home != home:  # an earlier release defined it here
            return _object(entry.home, shown)
        places = [home, *inventory.aliases(home, _modules_with_code())]
        found = (value for place in places if (value := _served(*place)) is not Fallback)
        value = next(found, Fallback)
        _made.setdefault(home, stand_in(entry, shown) if value is Fallback else value)
    return _made[home]


def _served(module: str, name: str) -> Any:
    if module in _modules_with_code():
        with contextlib.suppress(ImportError):  # it needs an optional package
            members = vars(import_whole(module))
            fallback = members.get("__getattr__")
            if name in members or not isinstance(fallback, Fallback):
                value = members.get(name, Fallback)
            else:
                value = fallback.served(name)
            return Fallback if isinstance(value, ModuleType) else value
    return Fallback


@cache
def _modules_with_code() -> list[str]:
    facade = Path(sys.modules["torch"].__path__[0])
    paths = (path.relative_to(facade).with_suffix("") for path in facade.rglob("*.py"))
    return sorted(".".join(("torch", *path.parts)).removesuffix(".__init__") for path in paths)


def exported(module: ModuleType, own: Iterable[str] = ()) -> list[str]:
    """What a star import takes. `own` is the module's own `__all__`."""
    entries = inventory.entries(module.__name__)
    names = [name for name, entry in entries.items() if entry.is_exported]
    if not names:
        names = [name for name, entry in entries.items() if not entry.is_former]
        names = [name for name in dict.fromkeys([*(own or vars(module)), *names]) if not name.startswith("_")]
    return [name for name in names if not policy.withheld_for(f"{module.__name__}.{name}")]


def serves_nothing(module: ModuleType) -> bool:
    """Whether it is only in the inventory, and has no name of its own for something served."""
    if not isinstance(module.__loader__, _Loader):
        return False
    name = module.__name__
    own = (entry for entry in inventory.entries(name).values() if entry.is_exported or entry.home[0] == name)
    values = (_object(entry.home, ".".join(entry.home)) for entry in own)
    return not any(isinstance(value, FunctionType) and not is_refusing(value) for value in values)


def module_spec(name: str, asker: FrameType) -> ModuleSpec | None:
    if not (inventory.has_module(name) or inventory.is_left_out(name)):
        return None
    is_import = asker.f_back is not None and asker.f_back.f_code.co_name == "_find_and_load_unlocked"
    reason = _why_absent(name, inventory.is_former_module(name), asker)
    if reason and is_import:
        raise swallowed.noted(ModuleNotFoundError(f"No module named {name!r}: {reason}", name=name))
    if reason or (not is_import and "._" in name):  # `find_spec` is a probe, and must not raise
        return None
    return ModuleSpec(name, _Loader(), is_package=inventory.is_package(name))  # type: ignore[arg-type]


class _Loader:
    """Makes a module that has only the inventory's names."""

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        add_fallback(module)
        vars(module)["__dir__"] = lambda: [*vars(module), *exported(module)]
        package, _, name = module.__name__.rpartition(".")
        if (entry := inventory.entries(package).get(name)) and entry.home != (module.__name__, ""):
            _keep_attribute(sys.modules[package], name)


def _keep_attribute(package: ModuleType, name: str) -> None:
    """Python is about to bind a submodule over the function of the same name, which in PyTorch is bound later."""
    kind: Any = type(package)

    def ignore_once(self: ModuleType, key: str, value: object) -> None:
        if key == name:
            kind.__setattr__(self, "__class__", kind)
        else:
            kind.__setattr__(self, key, value)

    package.__class__ = type(kind.__name__, (kind,), {"__setattr__": ignore_once})
