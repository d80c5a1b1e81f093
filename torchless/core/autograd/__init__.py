"""Reverse-mode differentiation. Ops record rules made of ordinary ops, so gradients can be differentiated too."""
