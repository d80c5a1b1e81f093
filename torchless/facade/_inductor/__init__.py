"""The names of PyTorch's compiler that libraries use."""

from torch._inductor import config
from torch.compiler import cudagraph_mark_step_begin
