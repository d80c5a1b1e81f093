"""oneDNN's switches."""

from contextlib import AbstractContextManager
from typing import Any

from torch._switches import switched
from torch.backends.cudnn import is_available

enabled = True
allow_tf32 = deterministic = False


def flags(enabled: bool = False, **values: Any) -> AbstractContextManager[None]:
    return switched(globals(), {"enabled": enabled, **values})


is_acl_available = is_available
