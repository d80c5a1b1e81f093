"""What thinc, and so spaCy, asks while it is imported."""

import torch

__all__ = ["amp_definitely_not_available"]


def amp_definitely_not_available() -> bool:
    return not torch.cuda.is_available()
