"""The two steps of `GradScaler` that trainers also call themselves."""

from __future__ import annotations

from collections.abc import Sequence

from torchless.core.forms.registry import op
from torchless.core.tensor import Tensor


@op("torch._amp_foreach_non_finite_check_and_unscale_")
def unscale_(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        # The inverse of a large scale is zero in half precision.
        grad.copy_((grad if grad.element_size() > 2 else grad.float()) * inv_scale.reshape(()))


@op("torch._amp_update_scale_")
def update_scale_(
    scale: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    overflowed, streak = found_inf != 0, growth_tracker + 1
    grown, grows = scale * scale_growth_factor, streak == growth_interval
    scale.copy_((scale * scale_backoff_factor).where(overflowed, grown.where(grows & grown.isfinite(), scale)))
    growth_tracker.copy_(streak.masked_fill(overflowed | grows, 0))
    return scale
