"""`torch.nn.functional`, served from the registry of ops."""

from torchless.core.dispatch import namespace

globals().update(namespace(__name__))
