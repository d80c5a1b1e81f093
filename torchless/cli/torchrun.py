"""The `torchrun` command. PyTorch installs one too, and each runs whichever `torch` is switched on."""

import sys
from importlib import import_module
from importlib.util import find_spec


def main() -> None:
    if find_spec("torch") is None:
        sys.exit(
            "torchrun: torchless is off, and PyTorch is not installed. Set TORCHLESS=1, or run `torchless install`."
        )
    import_module("torch.distributed.run").main()
