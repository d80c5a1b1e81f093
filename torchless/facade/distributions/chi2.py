"""The chi-squared distribution."""

from typing import Any

from torch import Tensor
from torch.distributions.gamma import Gamma


class Chi2(Gamma):
    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(df * 0.5, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        return self.concentration * 2
