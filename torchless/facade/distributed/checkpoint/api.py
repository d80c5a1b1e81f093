"""A checkpoint's steps succeed on every rank, or fail on every rank."""

import traceback
from collections.abc import Callable
from typing import Any

from torch import distributed
from torch.distributed._groups import Group
from torch.distributed._objects import gathered
from torchless.errors import UnsupportedError


class CheckpointException(BaseException):
    """`failures` has each failed rank's error and stack. As in PyTorch, `except Exception` does not catch it."""

    def __init__(self, msg: str, failures: dict[int, Any]) -> None:
        super().__init__(msg, failures)
        self.failures = failures

    def __str__(self) -> str:
        told = [f"rank {rank}: {type(error).__name__}: {error}" for rank, (error, _) in self.failures.items()]
        return "\n".join([f"{self.args[0]} failed", *told])


class Ranks:
    def __init__(self, group: Group, no_dist: bool) -> None:
        self._group, self._alone = group, no_dist or not distributed.is_initialized()
        self.rank = 0 if self._alone else distributed.get_rank(group)

    def together(self, name: str, step: Callable[[], Any]) -> list[Any]:
        """What `step` returned on each rank."""
        result = failure = cause = None
        try:
            result = step()
        except Exception as error:
            failure, cause = (error, traceback.extract_tb(error.__traceback__)), error
        outcomes = [(result, failure)] if self._alone else gathered((result, failure), self._group)
        if failures := {rank: failure for rank, (_, failure) in enumerate(outcomes) if failure}:
            raise CheckpointException(name, failures) from cause
        return [result for result, _ in outcomes]


def built_in(given: Any, kind: type) -> Any:
    """A program's own subclass would count on PyTorch's protocol between planners and storages, which is not here."""
    if not isinstance(given, kind) or not type(given).__module__.startswith(__name__.rpartition(".")[0]):
        raise UnsupportedError(f"Checkpoints take a {kind.__name__}, and no class of your own such as {type(given)}")
    return given
