"""What every distribution has."""

from typing import Any

import torch
from torch import Size, Tensor
from torch.distributions import constraints
from torch.distributions.utils import Shape, lazy_property


class Distribution:
    has_rsample = False
    has_enumerate_support = False
    arg_constraints: Any = None
    support: Any = None
    _validate_args = __debug__

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        if value not in (True, False):
            raise ValueError(f"validate_args must be True or False, not {value!r}")
        Distribution._validate_args = value

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        for name, constraint in (self.arg_constraints or {}).items() if self._validate_args else ():
            is_derived = name not in vars(self) and isinstance(getattr(type(self), name, None), lazy_property)
            if not is_derived and not constraints.is_dependent(constraint):
                value = getattr(self, name)
                self._require(
                    constraint, value if isinstance(value, Tensor) else torch.as_tensor(value), f"parameter {name}"
                )

    def _require(self, constraint: constraints.Constraint, value: Tensor, role: str) -> None:
        if not value.is_meta and not (holds.all() if (holds := constraint.check(value)).ndim else holds):
            raise ValueError(
                f"Expected {role} (Tensor of shape {tuple(value.shape)}) of distribution {type(self).__name__} "
                f"to satisfy the constraint {constraint!r}, but found invalid values:\n{value}"
            )

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError("The value argument to log_prob must be a Tensor")
        if value.shape != (expected := (*self._batch_shape, *self._event_shape)):
            fits = all(1 in pair or pair[0] == pair[1] for pair in zip(value.shape[::-1], expected[::-1], strict=False))
            if not fits or value.shape[value.ndim - len(self._event_shape) :] != self._event_shape:
                raise ValueError(
                    f"A value of {value.shape} does not fit batch {self._batch_shape}, event {self._event_shape}"
                )
        if (support := self.support) is not None:
            self._require(support, value, "value argument")

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise NotImplementedError(f"{type(self).__name__} has its own __init__, so it must define expand too")
        return object.__new__(type(self)) if _instance is None else _instance

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    @property
    def mean(self) -> Tensor:
        raise NotImplementedError

    @property
    def mode(self) -> Tensor:
        raise NotImplementedError

    @property
    def variance(self) -> Tensor:
        raise NotImplementedError

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Any:
        raise NotImplementedError

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with torch.no_grad():
            return self._draw(sample_shape)

    def _draw(self, sample_shape: Shape) -> Tensor:
        return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        raise NotImplementedError

    def sample_n(self, n: int) -> Tensor:
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def cdf(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def icdf(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def enumerate_support(self, expand: bool = True) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    def __repr__(self) -> str:
        given = {name: torch.as_tensor(vars(self)[name]) for name in self.arg_constraints or () if name in vars(self)}
        shown = (f"{name}: {value if value.numel() == 1 else value.shape}" for name, value in given.items())
        return f"{type(self).__name__}({', '.join(shown)})"
