"""`torch.nn.functional`, served from the registry of ops."""

from typing import TYPE_CHECKING, Any

from torch.nn._multi_head import multi_head_attention_forward  # noqa: F401
from torchless.core.dispatch import namespace

globals().update(namespace(__name__))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
