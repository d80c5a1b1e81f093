"""Hiding the packages that are compiled against PyTorch, so that libraries choose their fallbacks."""

import sys
from importlib.machinery import PathFinder

EXTENSIONS = frozenset(
    {
        "apex",
        "bitsandbytes",
        "causal_conv1d",
        "deepspeed",
        "fbgemm_gpu",
        "flash_attn",
        "flash_attn_3",
        "flash_attn_interface",
        "functorch",
        "intel_extension_for_pytorch",
        "mamba_ssm",
        "natten",
        "sageattention",
        "torch_cluster",
        "torch_mlu",
        "torch_musa",
        "torch_npu",
        "torch_scatter",
        "torch_sparse",
        "torch_tensorrt",
        "torch_xla",
        "torchao",
        "torchaudio",
        "torchcodec",
        "torchtext",
        "torchvision",
        "transformer_engine",
        "triton",
        "xformers",
    }
)


def hide_extensions() -> None:
    """Make the installed extensions look absent: `find_spec` gives None and `import` raises ModuleNotFoundError."""
    for name in EXTENSIONS:
        if name not in sys.modules and PathFinder.find_spec(name):
            sys.modules[name] = None  # type: ignore[assignment]


def hidden_extensions() -> list[str]:
    return sorted(name for name in EXTENSIONS if sys.modules.get(name, False) is None)
