"""Sizes as tensors, which exportable models compute with."""

import torch

shape_as_tensor = torch._shape_as_tensor
