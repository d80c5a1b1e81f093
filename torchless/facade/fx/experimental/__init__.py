"""The part of `torch.fx.experimental` that eager code calls."""
