"""`torch.nn.functional`, served from the registry of ops."""

from torch.nn._multi_head import multi_head_attention_forward  # noqa: F401
from torchless.core.dispatch import namespace

globals().update(namespace(__name__))
