"""Other ways for DistributedDataParallel to average a bucket."""

from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
