"""Ranks with uneven inputs: one that has run out keeps answering the others' collectives until all have."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import distributed


class JoinHook:
    def main_hook(self) -> None:
        """Answer the collectives of one step of the ranks that are still at work."""

    def post_hook(self, is_last_joiner: bool) -> None:
        """Called once, when all have finished."""


class _JoinConfig(NamedTuple):
    enable: bool = False
    throw_on_early_termination: bool = False
    is_first_joinable: bool = False


class Joinable(ABC):
    _join_config = _JoinConfig()

    @abstractmethod
    def join_hook(self, **kwargs: Any) -> JoinHook: ...

    @property
    @abstractmethod
    def join_device(self) -> torch.device: ...

    @property
    @abstractmethod
    def join_process_group(self) -> Any: ...


def _count_working(joinable: Joinable, working: bool) -> distributed.Work:
    count, group = torch.full((1,), float(working), device=joinable.join_device), joinable.join_process_group
    work = distributed.all_reduce(count, group=group, async_op=True)
    if joinable._join_config.throw_on_early_termination and work.wait() and 0 < count.item() < group.size():
        raise RuntimeError("Detected at least one rank that exhausted inputs, so every rank stops here.")
    return work


class Join:
    def __init__(
        self, joinables: list[Joinable], enable: bool = True, throw_on_early_termination: bool = False, **kwargs: Any
    ) -> None:
        if not joinables:
            raise ValueError("Join needs at least one Joinable")
        if any(each.join_process_group is not joinables[0].join_process_group for each in joinables):
            raise ValueError("The members of a Join must share one process group")
        self._joinables, self._enable = joinables, enable
        self._hooks = [each.join_hook(**kwargs) for each in joinables]
        for each in joinables:
            each._join_config = _JoinConfig(enable, throw_on_early_termination, each is joinables[0])

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if self._enable and kind is None:
                self._shadow_the_others()
        finally:
            for each in self._joinables:
                each._join_config = _JoinConfig()

    def _shadow_the_others(self) -> None:
        is_last = True
        while (work := _count_working(self._joinables[0], working=False)).wait() and work.result()[0].item():
            is_last = False
            for hook in self._hooks:
                hook.main_hook()
        for hook in self._hooks:
            hook.post_hook(is_last)

    @staticmethod
    def notify_join_context(joinable: Joinable) -> distributed.Work | None:
        """Call before each step's collectives. The result's tensor counts the ranks that are still at work."""
        config = joinable._join_config
        return _count_working(joinable, working=True) if config.enable and config.is_first_joinable else None
