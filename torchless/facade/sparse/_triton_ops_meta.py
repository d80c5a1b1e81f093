"""The tuner of PyTorch's block-sparse kernels, which torchao imports."""

from torch._refusal import refusing

get_meta, minimize, update = (
    refusing(__name__, name, "there is no Triton") for name in ("get_meta", "minimize", "update")
)
