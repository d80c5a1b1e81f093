"""Averaging as it is, and rounded to half precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import GradBucket
from torch.futures import Future

Hook = Callable[[Any, GradBucket], Future[Tensor]]


def allreduce_hook(process_group: Any, bucket: GradBucket) -> Future[Tensor]:
    share = bucket.buffer().div_(distributed.get_world_size(process_group))
    summed = distributed.all_reduce(share, group=process_group, async_op=True).get_future()
    return summed.then(lambda finished: finished.value()[0])


def _rounding(hook: Hook, dtype: torch.dtype) -> Hook:
    def rounded(state: Any, bucket: GradBucket) -> Future[Tensor]:
        own = bucket.buffer().dtype
        bucket.set_buffer(bucket.buffer().to(dtype))
        return hook(state, bucket).then(lambda finished: finished.value().to(own))

    return rounded


def fp16_compress_wrapper(hook: Hook) -> Hook:
    return _rounding(hook, torch.float16)


def bf16_compress_wrapper(hook: Hook) -> Hook:
    return _rounding(hook, torch.bfloat16)


fp16_compress_hook, bf16_compress_hook = fp16_compress_wrapper(allreduce_hook), bf16_compress_wrapper(allreduce_hook)
