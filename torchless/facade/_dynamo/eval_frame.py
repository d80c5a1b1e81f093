"""What `torch.compile` returns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import _inductor, compiler
from torch._dynamo import config
from torch.nn import Module
from torchless.engine import compiled as engine
from torchless.errors import UnsupportedError


class CompileContext:
    """The arguments of `torch.compile`. Call it on what is to be compiled."""

    def __init__(self, backend: Any, mode: str | None, options: dict[str, Any] | None) -> None:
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
        @functools.wraps(target)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            if config.disable or compiler.set_stance.current == "force_eager":
                return target(*args, **kwargs)
            return engine.call(self.mode, target, args, kwargs)

        compiled._torchdynamo_orig_callable = target  # type: ignore[attr-defined]
        return compiled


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
