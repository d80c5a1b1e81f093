"""Turns functions over tinygrad values into cached kernels, and launches them. Knows nothing of torch."""

from torchless.engine.environment import import_tinygrad

import_tinygrad()
