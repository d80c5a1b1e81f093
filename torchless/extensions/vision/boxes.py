"""How boxes overlap: non-maximum suppression, and the intersection over union of rotated ones."""

import numpy as np

import torch
from torch import Tensor
from torchless.core.lazy.fusion import launch
from torchless.core.tensor.storage import Number
from torchless.extensions.serving import require_alike, widened
from torchless.mappings.kernels.common import suppression


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    if dets.dim() != 2 or dets.shape[1] != 4 or scores.shape != dets.shape[:1]:
        raise RuntimeError(f"nms needs [N, 4] boxes and [N] scores, not {list(dets.shape)} and {list(scores.shape)}")
    if not (total := len(dets)):
        return dets.new_empty(0, dtype=torch.int64)
    require_alike("nms", dets, scores if dets.is_cpu else scores.to(dets.dtype))
    order = scores.argsort(descending=True, stable=True)
    boxes, kept = widened(dets)[order].t().contiguous(), order.new_ones(total, dtype=torch.bool)
    if boxes.dtype is torch.float32 and float(nearest := np.float32(iou_threshold)) > iou_threshold:
        iou_threshold = float(np.nextafter(nearest, np.float32(-np.inf)))  # compares as the float64 threshold would
    threshold, block = Number(float(iou_threshold), boxes.dtype), 512 if dets.is_cpu else 64
    for first in range(0, total, block):
        count = min(block, total - first)
        launch(suppression.within_block, [kept], boxes, threshold, first, count)
        if later := total - first - count:
            launch(suppression.after_block, [kept], boxes, threshold, first, count, later, work=later * count)
    return order[kept]


def _crossings(start: Tensor, step: Tensor, half: Tensor) -> tuple[Tensor, Tensor]:
    """The parts of an edge at which it enters and leaves the band within `half` of zero."""
    step = step.where(step.abs() > 1e-30, 1e-30)
    first, second = (-half - start) / step, (half - start) / step
    return first.minimum(second), first.maximum(second)


def rotated_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Boxes are a centre, a width, a height and an angle in degrees.

    In the first box's frame, the second's outline is pressed into the first box, and then encloses what they share.
    Unlike a search for the corners of that area, this needs no special case for edges that coincide.
    """
    if any(boxes.dim() != 2 or boxes.shape[1] != 5 for boxes in (boxes1, boxes2)):
        raise RuntimeError(f"rotated boxes have 5 columns, but got sizes {list(boxes1.shape)} and {list(boxes2.shape)}")
    require_alike("box_iou_rotated", boxes1, boxes2)
    x1, y1, width1, height1, angle1 = widened(boxes1).t()[:, None, :, None]
    x2, y2, width2, height2, angle2 = widened(boxes2).t()[:, None, None, :]

    def turned(x: Tensor, y: Tensor, degrees: Tensor) -> Tensor:
        cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
        return torch.stack([x * cos + y * sin, y * cos - x * sin])

    along, across = x1.new_tensor([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]])[..., None, None]
    corners = turned(x2 - x1, y2 - y1, -angle1) + turned(along * width2, across * height2, angle2 - angle1)
    (x, y), (dx, dy), half = corners, corners.roll(-1, 1) - corners, height1 / 2
    enters, leaves = (part.clamp(0, 1) for part in _crossings(x, dx, width1 / 2))
    parts = torch.stack([enters, *(part.clamp(enters, leaves) for part in _crossings(y, dy, half)), leaves])
    heights = (y + parts * dy).clamp(-half, half)
    shared = (parts.diff(dim=0) * (heights[1:] + heights[:-1]) * dx).sum((0, 1)).abs() / 2
    area1, area2 = (width1 * height1)[0], (width2 * height2)[0]
    return (shared / (area1 + area2 - shared)).clamp(0, 1).where((area1 >= 1e-14) & (area2 >= 1e-14), 0).float()
