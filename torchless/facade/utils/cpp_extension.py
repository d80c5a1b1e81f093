"""Libraries import these to build optional kernels, and fall back when that fails."""

CUDA_HOME = ROCM_HOME = None
