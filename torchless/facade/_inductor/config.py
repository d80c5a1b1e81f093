"""Settings of PyTorch's compiler that guides set. Only `max_autotune` and `triton.cudagraphs` have an effect."""

from types import SimpleNamespace

from torch._switches import patcher

conv_1x1_as_mm = coordinate_descent_tuning = coordinate_descent_check_all_directions = max_autotune = False
epilogue_fusion = fx_graph_cache = True
triton = SimpleNamespace(cudagraphs=False, unique_kernel_names=True)

patch = patcher(globals())
