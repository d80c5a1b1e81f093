"""Settings of PyTorch's symbolic sizes. Sizes are always arguments of a kernel here, so these change nothing."""

from torch._switches import patcher

use_duck_shape = True
backed_size_oblivious = meta_nonzero_assume_all_nonzero = False

patch = patcher(globals())
