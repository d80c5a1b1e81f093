"""Tensors to and from numpy and Python."""

from typing import Any

import numpy as np

from torchless.core import fusion
from torchless.core.dispatch import op
from torchless.core.tensor import Tensor
from torchless.core.transfer import as_array, to_array


@op("Tensor.numpy")
def numpy(input: Tensor) -> np.ndarray:
    fusion.expose(input._storage)
    return as_array(input)


@op("Tensor.tolist")
def tolist(input: Tensor) -> Any:
    return to_array(input).tolist()


@op("Tensor.item")
def item(input: Tensor) -> Any:
    return to_array(input).item()
