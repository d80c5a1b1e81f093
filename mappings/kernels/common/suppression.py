"""Non-maximum suppression, a block of boxes at a time. The boxes are [4, count], best first."""

from tinygrad import UOp, dtypes

from torchless.mappings.language.kernel import Array, Index, Kernel


def _suppress(k: Kernel, kept: Array, boxes: Array, box: UOp, first: Index, count: Index, threshold: UOp) -> None:
    """Drops `box` if it overlaps one that was kept among the `count` from `first` on."""
    with k.when(kept[box]):
        left, top, right, bottom = (boxes[side, box] for side in range(4))
        area = k.settle((right - left) * (bottom - top))

        def overlaps(step: UOp) -> UOp:
            x0, y0, x1, y1 = (boxes[side, first + step] for side in range(4))
            width, height = right.minimum(x1) - left.maximum(x0), bottom.minimum(y1) - top.maximum(y0)
            shared = (width.maximum(0) * height.maximum(0)).detach()
            union = ((x1 - x0) * (y1 - y0)).detach() + area - shared
            return (kept[first + step] & (shared / union > threshold)).cast(dtypes.int32)

        kept[box] = k.fold("max", dtypes.int32, [count], overlaps) < 1


def within_block(k: Kernel, kept: Array, boxes: Array, threshold: UOp, first: Index, count: Index) -> None:
    with k.parallel([1]), k.loop(count) as step:
        _suppress(k, kept, boxes, first + step, first, step, threshold)


def after_block(k: Kernel, kept: Array, boxes: Array, threshold: UOp, first: Index, count: Index, later: Index) -> None:
    with k.parallel([later]) as (step,):
        _suppress(k, kept, boxes, first + count + step, first, count, threshold)
