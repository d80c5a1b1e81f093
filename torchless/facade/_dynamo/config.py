"""Settings of PyTorch's tracer. Only `disable` and `error_on_recompile` have an effect."""

import os

from torch._switches import patcher

disable = "1" in (os.environ.get("TORCH_COMPILE_DISABLE"), os.environ.get("TORCHDYNAMO_DISABLE"))
cache_size_limit = recompile_limit = 8
accumulated_cache_size_limit = accumulated_recompile_limit = 256
automatic_dynamic_shapes = assume_static_by_default = inline_inbuilt_nn_modules = True
capture_scalar_outputs = capture_dynamic_output_shape_ops = error_on_recompile = suppress_errors = verbose = False
skip_fwd_side_effects_in_bwd_under_checkpoint = False

patch = patcher(globals())
