"""Several processes working together. Every backend name is served by MPI."""

from torch.distributed import _mpiexec
from torch.distributed._buckets import GradBucket
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import *

_mpiexec.adopt_environment()
