"""Wrappers that spread a model's batches over devices."""

from torch.nn.parallel.data_parallel import DataParallel, data_parallel, parallel_apply, replicate
from torch.nn.parallel.distributed import DistributedDataParallel
from torch.nn.parallel.scatter_gather import gather, scatter

__all__ = [
    "DataParallel",
    "DistributedDataParallel",
    "data_parallel",
    "gather",
    "parallel_apply",
    "replicate",
    "scatter",
]
