"""The named tuples that ops return."""

from torchless.core.primitives.return_types import BY_NAME

all_return_types = list(BY_NAME.values())
globals().update(BY_NAME)
