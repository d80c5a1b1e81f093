"""Libraries import these to build optional kernels, and fall back when that fails."""

from torch._refusal import refusing

CUDA_HOME = ROCM_HOME = None

for _name in ("load", "load_inline", "BuildExtension", "CppExtension", "CUDAExtension"):
    globals()[_name] = refusing(__name__, _name, "extensions link to PyTorch; add the op with torchless.register_op")
