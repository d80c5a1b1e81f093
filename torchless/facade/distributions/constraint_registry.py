"""Finds a transform from unconstrained numbers to a constrained set."""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributions import constraints
from torch.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    SigmoidTransform,
    SoftmaxTransform,
    StickBreakingTransform,
    Transform,
    identity_transform,
)


class ConstraintRegistry:
    def __init__(self) -> None:
        self._factories: dict[type, Callable[[Any], Transform]] = {}

    def register(self, constraint: Any, factory: Callable[[Any], Transform] | None = None) -> Any:
        """Also serves as a decorator of the factory."""
        if factory is None:
            return functools.partial(self.register, constraint)
        self._factories[constraint if isinstance(constraint, type) else type(constraint)] = factory
        return factory

    def __call__(self, constraint: constraints.Constraint) -> Transform:
        if type(constraint) not in self._factories:
            raise NotImplementedError(f"Cannot transform {type(constraint).__name__} constraints")
        return self._factories[type(constraint)](constraint)


def _from_bound(bound: Any, direction: int) -> Transform:
    return ComposeTransform([ExpTransform(), AffineTransform(bound, direction)])


def _between(bounds: Any) -> Transform:
    width = bounds.upper_bound - bounds.lower_bound
    return ComposeTransform([SigmoidTransform(), AffineTransform(bounds.lower_bound, width)])


def _with_bijections() -> ConstraintRegistry:
    registry = ConstraintRegistry()
    registry._factories = {
        constraints._Real: lambda _: identity_transform,
        constraints.independent: lambda each: IndependentTransform(
            registry(each.base_constraint), each.reinterpreted_batch_ndims
        ),
        constraints.greater_than: lambda bounds: _from_bound(bounds.lower_bound, 1),
        constraints.greater_than_eq: lambda bounds: _from_bound(bounds.lower_bound, 1),
        constraints.less_than: lambda bounds: _from_bound(bounds.upper_bound, -1),
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        constraints._CorrCholesky: lambda _: CorrCholeskyTransform(),
    }
    return registry


biject_to, transform_to = _with_bijections(), _with_bijections()
transform_to.register(constraints.simplex, lambda _: SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda _: LowerCholeskyTransform())
transform_to.register(constraints.positive_definite, lambda _: PositiveDefiniteTransform())
transform_to.register(constraints.positive_semidefinite, lambda _: PositiveDefiniteTransform())
biject_to.register(constraints.simplex, lambda _: StickBreakingTransform())
