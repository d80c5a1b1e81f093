"""Triton's kernels need PyTorch's tensors, so libraries must take their other paths."""


def has_triton() -> bool:
    return False


has_triton_package = has_triton_tma = has_triton_tma_device = has_triton_stable_tma_api = has_triton
