"""What `torch.compile` returns."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import _inductor, compiler
from torch._dynamo import _recompiles, config
from torch._dynamo.exc import RecompileError
from torch.nn import Module
from torch.optim import Optimizer
from torchless.capture.guards.operands import LISTINGS, REGISTRIES
from torchless.capture.sites import Site, signature_of
from torchless.core.lazy.observing import observers
from torchless.engine import compiled as engine
from torchless.errors import UnsupportedError

REGISTRIES[Module.__getattr__.__code__] = ("_parameters", "_buffers", "_modules")
LISTINGS[Optimizer._all_params] = "param_groups"


class CompileContext:
    """The arguments of `torch.compile`. Call it on what is to be compiled."""

    dynamic: bool | None = None  # which older pickles lack

    def __init__(
        self, backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None = None
    ) -> None:
        self.dynamic = dynamic
        if mode is not None and options is not None:
            raise RuntimeError("Either mode or options can be specified, but both can't be specified at the same time.")
        if callable(backend):
            raise UnsupportedError("torch.compile makes no FX graph to give to a custom backend. Leave `backend` out")
        if backend not in (known := compiler.list_backends(())):
            raise RuntimeError(f"Invalid backend: {backend!r}. torchless has {', '.join(known)}")
        self.mode = engine.EAGER
        if backend in compiler.list_backends():
            chosen = {name.replace("-", "_"): value for name, value in (options or {}).items()}
            chosen |= _inductor.list_mode_options(mode or "default")
            self.mode = engine.COMPILED._replace(
                replays=backend == "cudagraphs" or chosen.get("triton.cudagraphs", _inductor.config.triton.cudagraphs),
                searches=chosen.get("max_autotune", _inductor.config.max_autotune),
            )

    def __call__(self, target: Callable[..., Any]) -> Any:
        if not callable(target):
            raise TypeError(f"torch.compile needs a function or a module, not {type(target).__name__}")
        return OptimizedModule(target, self) if isinstance(target, Module) else self.function(target)

    def function(self, target: Callable[..., Any]) -> Callable[..., Any]:
        is_module_call = isinstance(target, types.MethodType) and target.__name__ in ("__call__", "_call_impl")
        site, mode = Site(target.__self__ if is_module_call else target), self.mode  # type: ignore[attr-defined]

        @functools.wraps(target)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            stance = compiler.set_stance.current
            if config.disable or stance == "force_eager":
                return target(*args, **kwargs)
            if mode is engine.EAGER:
                return engine.call(mode, target, args, kwargs, True)
            if config.error_on_recompile or stance == "fail_on_recompile":
                self._require_known(site, args, kwargs, stance)
            elif site.asleep and not observers:  # the shortest way to the Python, for a small function's sake
                site.asleep -= 1
                return engine.call(mode, target, args, kwargs, True, site.module_caller)
            return engine.call(mode, site.call, (target, args, kwargs, stance != "eager_on_recompile"), {}, True)

        compiled._torchdynamo_orig_callable = target  # type: ignore[attr-defined]
        return compiled

    def _require_known(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], stance: str) -> None:
        if (earlier := site.signatures_so_far()) is None or (not earlier and stance != "fail_on_recompile"):
            return
        if _recompiles.is_new(site.loosened(signature_of(args, kwargs)), earlier, self.dynamic):
            switch = "the stance is fail_on_recompile" if stance == "fail_on_recompile" else "error_on_recompile is set"
            raise RecompileError(f"{site.name} gets arguments of a new kind, and {switch}")


class OptimizedModule(Module):
    """A compiled module. Attributes that are not its own are read, set and deleted on the original, `_orig_mod`."""

    _OWN = frozenset(("_orig_mod", "dynamo_ctx", "forward", "_compiled_call_impl", "__dict__", *vars(Module())))

    def __init__(self, mod: Module, dynamo_ctx: CompileContext) -> None:
        super().__init__()
        self._orig_mod, self.dynamo_ctx = mod, dynamo_ctx
        self._bind()

    def _bind(self) -> None:
        self.forward = self.dynamo_ctx.function(self._orig_mod.__call__)

    @property
    def training(self) -> bool:
        return bool(self._orig_mod.training)

    @training.setter
    def training(self, value: bool) -> None:
        if "_orig_mod" in self.__dict__.get("_modules", ()):
            self._orig_mod.training = value

    def __getattr__(self, name: str) -> Any:
        original = self.__dict__.get("_modules", {}).get("_orig_mod")
        if original is None:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return original if name == "_orig_mod" else getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._OWN or hasattr(type(self), name):
            super().__delattr__(name)
        else:
            delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._orig_mod), *super().__dir__()})

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._orig_mod, self.dynamo_ctx), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __deepcopy__(self, memo: dict[int, Any]) -> OptimizedModule:
        """Defined so that the original's own `__deepcopy__`, if it has one, is not taken for the wrapper's."""
        memo[id(self)] = twin = OptimizedModule(copy.deepcopy(self._orig_mod, memo), self.dynamo_ctx)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin
