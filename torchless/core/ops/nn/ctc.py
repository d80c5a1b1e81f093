"""Connectionist temporal classification: the likelihood of a label sequence, summed over its alignments in time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torchless.core.autograd.graph import differentiated
from torchless.core.dispatch.traits import autocast
from torchless.core.ops.nn.common import functional, ops, positions, widened
from torchless.core.ops.nn.losses import reduced
from torchless.core.primitives.checks import require_floats
from torchless.core.tensor import Tensor, dtypes

# Stands for log(0), which would make gradients NaN.
_IMPOSSIBLE = -1e30
Lengths = Tensor | Sequence[int]


def _read_lengths(lengths: Lengths, name: str, batch: int, limit: int) -> list[int]:
    values = ops.as_tensor(lengths, device="cpu").reshape(-1)
    if values.is_floating_point() or len(values) != batch or values.min() < 0 or values.max() > limit:
        raise RuntimeError(f"{name} must hold {batch} integers between 0 and {limit}, but got {values.tolist()}")
    return values.tolist()


def _with_blanks(targets: Tensor, lengths: list[int], blank: int) -> Tensor:
    """Each sequence's labels as a row, with a blank before, between and after them."""
    if targets.dim() > 2 or len(targets) != (sum(lengths) if targets.dim() == 1 else len(lengths)):
        raise RuntimeError(f"targets of size {list(targets.shape)} do not match target_lengths {lengths}")
    states = targets.new_full((len(lengths), 2 * max(lengths) + 1), blank)
    for row, (labels, length) in enumerate(zip(targets.split(lengths) if targets.dim() == 1 else targets, lengths)):
        states[row, 1 : 2 * length : 2] = labels[:length]
    return states


def _shifted(values: Tensor, by: int, fill: float) -> Tensor:
    return ops.constant_pad_nd(values, (by, 0), fill)[:, :-by]


@functional
@autocast(cpu="float32")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    require_floats("ctc_loss", log_probs.dtype)
    if log_probs.dim() not in (2, 3) or log_probs.numel() == 0 or not 0 <= blank < log_probs.shape[-1]:
        raise RuntimeError(
            f"ctc_loss needs non-empty 2D or 3D log_probs that include the blank, got {list(log_probs.shape)}"
        )
    scores = widened(log_probs if log_probs.dim() == 3 else log_probs[:, None])
    steps, batch, _ = scores.shape
    durations = _read_lengths(input_lengths, "input_lengths", batch, steps)
    lengths = _read_lengths(target_lengths, "target_lengths", batch, targets.shape[-1])
    states = _with_blanks(targets.to(scores.device, dtypes.int64), lengths, blank)
    duration, length = ops.tensor([durations, lengths], device=scores.device)
    running = (positions(steps, scores)[:, None] < duration)[..., None]
    emissions = scores.gather(2, states.expand(steps, -1, -1)).clamp_min(_IMPOSSIBLE).where(running, 0)
    may_skip = states != _shifted(states, 2, blank)  # the blank between two different labels is optional

    paths = emissions.new_full(states.shape, _IMPOSSIBLE)
    paths[:, 0] = 0
    for emission, active in zip(emissions[: max(durations)].unbind(), running):
        skipping = _shifted(paths, 2, _IMPOSSIBLE).where(may_skip, _IMPOSSIBLE)
        arriving = ops.stack([paths, _shifted(paths, 1, _IMPOSSIBLE), skipping]).logsumexp(0)
        paths = (arriving + emission).where(active, paths)
    end = 2 * length[:, None]
    loss = -ops.cat([paths.gather(1, end), _shifted(paths, 1, _IMPOSSIBLE).gather(1, end)], 1).logsumexp(1)
    if differentiated(scores):  # PyTorch's gradient is that of normalised scores, which adds their probabilities
        mass = scores.where(running, -math.inf).exp().sum((0, 2))
        loss = loss + (mass - mass.detach())
    hopeless = loss > -_IMPOSSIBLE / 2
    loss = loss.masked_fill(hopeless, 0) if zero_infinity else loss * ops.where(hopeless, math.inf, 1.0)
    loss = loss / length.clamp_min(1) if reduction == "mean" else loss
    return reduced(loss.reshape(log_probs.shape[1:-1]), reduction, log_probs)
