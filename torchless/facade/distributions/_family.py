"""What the built-in distributions share."""

import math
import operator
from typing import Any

from torch import Size, Tensor
from torch.distributions import constraints
from torch.distributions.distribution import Distribution
from torch.distributions.utils import Shape, broadcast_all, lazy_property, logits_to_probs, probs_to_logits
from torch.nn import functional as F

EULER = 0.5772156649015329
HALF_LOG_TAU = math.log(2 * math.pi) / 2


def forwarded(path: str) -> Any:
    """A property that reads a dotted path, such as `base_dist.loc`."""
    return property(operator.attrgetter(path))


def only_one(**options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    if len(given) != 1:
        raise ValueError(f"Exactly one of {', '.join(options)} must be specified.")
    return given


class Family(Distribution):
    """Its state is the parameters named in `arg_constraints`, and other distributions, from which `expand` follows."""

    def _broadcast(self, validate_args: bool | None, **parameters: Any) -> None:
        """Initialise a distribution of single numbers."""
        values = broadcast_all(*parameters.values())
        vars(self).update(zip(parameters, values, strict=True))
        Distribution.__init__(self, values[0].shape, validate_args=validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Any:
        new = object.__new__(type(self)) if _instance is None else _instance
        vars(new).update(vars(self), _batch_shape=Size(batch_shape))
        for name, value in vars(self).items():
            if isinstance(value, Distribution):
                inner = value.batch_shape[len(self.batch_shape) :]
                vars(new)[name] = value.expand((*batch_shape, *inner))
            elif isinstance(value, Tensor) and name in (self.arg_constraints or ()):
                vars(new)[name] = value.expand((*batch_shape, *value.shape[len(self.batch_shape) :]))
        return new

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        spread = values.view(-1, *[1] * len(self.batch_shape), *self.event_shape)
        return spread.expand(-1, *self._extended_shape()) if expand else spread


class LocationScale(Family):
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    loc: Tensor
    scale: Tensor
    mean = mode = forwarded("loc")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, loc=loc, scale=scale)

    def _standardised(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale

    def _blank(self, sample_shape: Shape) -> Tensor:
        return self.loc.new_empty(self._extended_shape(sample_shape))


class Odds(Family):
    """Given by either `probs` or `logits`."""

    arg_constraints: Any = {"probs": constraints.unit_interval, "logits": constraints.real}
    _is_binary = True

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, self._is_binary)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, self._is_binary)

    @property
    def _param(self) -> Tensor:
        return self.probs if "probs" in vars(self) else self.logits

    param_shape = forwarded("_param.shape")

    def _trials_log_prob(self, successes: Any, failures: Any) -> Tensor:
        return successes * F.logsigmoid(self.logits) + failures * F.logsigmoid(-self.logits)
