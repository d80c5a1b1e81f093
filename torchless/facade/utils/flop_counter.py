"""torchless cannot count floating-point operations. Model summaries make a counter even when they run nothing."""

from typing import Any, NoReturn

from torchless.errors import UnsupportedError


class FlopCounterMode:
    """Refuses to be entered, and so has counted nothing."""

    def __init__(self, mods: Any = None, depth: int = 2, display: bool = True, custom_mapping: Any = None) -> None:
        self.depth, self.display = depth, display

    def __enter__(self) -> NoReturn:
        raise UnsupportedError(
            "torch.utils.flop_counter.FlopCounterMode is not supported: it counts ATen's ops, which torchless does not "
            "run. Count under PyTorch, or leave out the example input that a model summary would run."
        )

    def __exit__(self, *exception: object) -> None:
        """`with` needs it."""

    def get_flop_counts(self) -> dict[str, dict[Any, int]]:
        return {}

    def get_total_flops(self) -> int:
        return 0
