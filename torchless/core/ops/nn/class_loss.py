"""The usual case of `nll_loss` and `cross_entropy`, in one kernel each way: a matrix, no weights, one result."""

from __future__ import annotations

import operator

from torchless.core.autograd import graph
from torchless.core.dispatch.state import active, needs_steps
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import positions
from torchless.core.primitives import index_errors
from torchless.core.tensor import Tensor, dtypes, empty, wrap
from torchless.core.tensor.layout import packed
from torchless.mappings.kernels.common import class_losses

_MOST_ROWS = 4096  # that one thread or block adds up, accurately and soon
_BULKY_FROM = 1 << 22  # logits


def is_usual(log_probs: Tensor, target: Tensor, reduction: str) -> bool:
    scores, labels = log_probs._layout, target._layout
    if active and needs_steps(log_probs, target):
        return False
    if reduction == "none" or len(scores.shape) != 2 or labels.shape != scores.shape[:1]:
        return False
    is_typed = dtypes.opmath(scores.dtype) is dtypes.float32 and scores.dtype.itemsize > 1
    is_typed = is_typed and labels.dtype is dtypes.int64 and not (scores.math_bits or labels.math_bits)
    runs = scores.backend is not None and labels.device is scores.device and scores.numel > 0
    return is_typed and runs and labels.numel <= _MOST_ROWS


def usual_loss(log_probs: Tensor, target: Tensor, ignore_index: int, reduction: str, logits: Tensor | None) -> Tensor:
    """With the `logits` that `log_probs` came from, backward goes straight to those."""
    layout, record = log_probs._layout, index_errors.record_for(log_probs._layout.device)
    loss, divisor = empty((), layout.dtype, layout.device), empty((), dtypes.float32, layout.device)
    outputs = loss, divisor, wrap(record.storage, packed((3,), dtypes.int64, layout.device))
    ignored = fusion.Number(operator.index(ignore_index), dtypes.int64)
    fusion.launch(class_losses.nll, outputs, log_probs, target, ignored, work=len(target), mean=reduction == "mean")
    record.after_launch(IndexError, "Target {} is out of bounds.")
    source, kept = (log_probs, ()) if logits is None else (logits, (log_probs,))
    return graph.record(loss, "NllLoss", (source, _gradient, divisor, target, ignored.value, layout.shape[1], *kept))


def _gradient(
    gradient: Tensor, divisor: Tensor, target: Tensor, ignore_index: int, classes: int, *log_probs: Tensor
) -> Tensor:
    # Left pending, a language model's gradient is stored only once it is in the half precision of the logits.
    is_bulky = gradient.dtype is dtypes.float32 and len(target) * classes >= _BULKY_FROM
    if active or is_bulky or graph.differentiating():
        share = (gradient / divisor).to(gradient.dtype).where(target[:, None] != ignore_index, 0)
        direct = (-share).where(positions(classes, target.device) == target[:, None], 0)
        return direct.addcmul(log_probs[0].exp(), share) if log_probs else direct
    result = empty((len(target), classes), gradient.dtype, target.device)
    ignored = fusion.Number(ignore_index, dtypes.int64)
    for operand in (gradient, target):
        fusion.materialise(operand._storage)
    inputs = gradient, divisor, target
    fusion.launch(class_losses.nll_gradient, [result], *inputs, ignored, *log_probs, work=4 * result.numel())
    return result
