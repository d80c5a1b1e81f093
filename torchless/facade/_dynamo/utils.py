"""What libraries ask before they call `torch.compile`."""

import torch


def is_compile_supported(device_type: str) -> bool:
    return torch.device(device_type).type in ("cpu", "cuda")
