"""Lightning 1 gives these hooks to every module. They save and load its ShardedTensors, and there can be none."""

from typing import Any


def state_dict_hook(module: Any, destination: Any, prefix: str, local_metadata: Any) -> None: ...


def pre_load_state_dict_hook(module: Any, state_dict: Any, prefix: str, *details: Any) -> None: ...
