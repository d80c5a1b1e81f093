"""Connectionist temporal classification: the likelihood of a label sequence, summed over its alignments in time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless.core.autograd.graph import record
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.traits import autocast
from torchless.core.lazy import fusion
from torchless.core.ops.nn.common import functional, ops, widened
from torchless.core.ops.nn.losses import reduced
from torchless.core.primitives import index_errors
from torchless.core.primitives.checks import require_floats
from torchless.core.primitives.transfer import from_array
from torchless.core.tensor import Tensor, dtypes, empty
from torchless.mappings.kernels.common import alignments
from torchless.mappings.kernels.common.alignments import BORDER

Lengths = Tensor | Sequence[int]
_STATE_WORK = 32  # elementwise operations for one state at one step


def _read_lengths(lengths: Lengths, name: str, batch: int, limit: int) -> list[int]:
    values = ops.as_tensor(lengths, device="cpu").reshape(-1)
    listed: list[int] = values.tolist()
    if values.is_floating_point() or len(listed) != batch or min(listed) < 0 or max(listed) > limit:
        raise RuntimeError(f"{name} must hold {batch} integers between 0 and {limit}, but got {listed}")
    return listed


def _first_targets(targets: Tensor, lengths: list[int]) -> Sequence[int]:
    if targets.dim() > 2 or len(targets) != (sum(lengths) if targets.dim() == 1 else len(lengths)):
        raise RuntimeError(f"targets of size {list(targets.shape)} do not match target_lengths {lengths}")
    spans = lengths[:-1] if targets.dim() == 1 else [targets.shape[1]] * (len(lengths) - 1)
    return list(itertools.accumulate(spans, initial=0))


@primitive()
def _with_blanks(targets: Tensor, table: Tensor, longest: int, blank: int, classes: int) -> Tensor:
    states = empty((table.shape[1], 2 * (longest + BORDER) + 1), dtypes.int32, targets.device)
    faults = index_errors.record_for(targets.device)
    fusion.launch(alignments.with_blanks, [states, faults.as_output()], fusion.stored(targets), table, blank, classes)
    faults.after_launch(RuntimeError)
    return states


@primitive()
def _forward_variables(scores: Tensor, states: Tensor, table: Tensor) -> Tensor:
    paths = empty((len(states), len(scores) + 1, states.shape[1] - BORDER), scores.dtype, scores.device)
    inputs = fusion.stored(scores), states, table
    fusion.launch(alignments.forward_variables, [paths], *inputs, work=paths.numel() * _STATE_WORK)
    return paths


@primitive()
def _path_loss(scores: Tensor, paths: Tensor, states: Tensor, table: Tensor, zero_infinity: bool) -> Tensor:
    loss = empty(paths.shape[:1], paths.dtype, paths.device)
    fusion.launch(alignments.losses, [loss], paths, table, work=len(loss), zero_infinity=zero_infinity)
    return loss


@primitive()
def _loss_gradient(scores: Tensor, paths: Tensor, states: Tensor, table: Tensor, zero_infinity: bool) -> Tensor:
    outputs = [empty(shape, scores.dtype, scores.device) for shape in (scores.shape, (len(states), 2, states.shape[1]))]
    inputs, work = (fusion.stored(scores), paths, states, table), paths.numel() * _STATE_WORK + scores.numel()
    fusion.launch(alignments.gradient, outputs, *inputs, work=work, zero_infinity=zero_infinity)
    return outputs[0]


@_path_loss.backward
def _record_loss(loss: Tensor, scores: Tensor, *others: Any) -> None:
    def to_scores(gradient: Tensor, *operands: Any) -> Tensor:
        return _loss_gradient(*operands) * gradient[:, None]

    record(loss, "CtcLoss", (scores, to_scores, scores, *others))


@_loss_gradient.backward
def _record_unsupported(result: Tensor, scores: Tensor, *_: Any) -> None:
    def refuse(gradient: Tensor) -> Tensor:
        raise RuntimeError("derivative for aten::_ctc_loss_backward is not implemented")

    record(result, "CtcLossBackward", (scores, refuse))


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
    steps, batch, classes = scores.shape
    durations = _read_lengths(input_lengths, "input_lengths", batch, steps)
    lengths = _read_lengths(target_lengths, "target_lengths", batch, targets.shape[-1])
    table = from_array(np.array([_first_targets(targets, lengths), lengths, durations], np.int64), None, scores.device)
    labels = targets.to(scores.device, dtypes.int64).reshape(-1)
    states = _with_blanks(labels, table, max(lengths), int(blank), classes)
    loss = _path_loss(scores, _forward_variables(scores.detach(), states, table), states, table, bool(zero_infinity))
    loss = loss / table[1].clamp_min(1) if reduction == "mean" else loss
    return reduced(loss.reshape(log_probs.shape[1:-1]), reduction, log_probs)
