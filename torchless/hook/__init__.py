"""Switching torchless on. This runs while Python starts, so it imports as little as it can."""

import os
import sys

from torchless.hook.finder import TorchFinder

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def is_active() -> bool:
    """Whether `import torch` gives torchless in this process."""
    return TorchFinder in sys.meta_path


def activate() -> None:
    """Serve `torch` from torchless, in this process and the ones that it starts. A second call changes nothing."""
    _install_finder()
    os.environ["TORCHLESS"] = "1"


def switch() -> bool | None:
    """What the `TORCHLESS` variable asks for, or None where it leaves the choice to `torchless install`."""
    return _SWITCH.get(os.environ.get("TORCHLESS", "").strip().lower())


def start(default: bool = False) -> None:
    """What the start-up files call. `default` applies where `TORCHLESS` does not decide."""
    wanted = switch()
    if wanted is None and os.environ.get("TORCHLESS"):
        import warnings

        warnings.warn(f"TORCHLESS={os.environ['TORCHLESS']} is ignored: set it to 1 or 0", stacklevel=1)
    if default if wanted is None else wanted:
        _install_finder()


def _install_finder() -> None:
    if is_active():
        return
    if (loaded := sys.modules.get("torch")) is not None:
        raise RuntimeError(
            f"torchless cannot replace a PyTorch that is already imported ({getattr(loaded, '__file__', loaded)}). "
            "Call torchless.activate() before anything imports torch, or start Python with TORCHLESS=1."
        )
    # First, or an installed PyTorch would supply the module or its version.
    sys.meta_path.insert(0, TorchFinder)
    # The Hub's kernels are binaries for PyTorch.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
