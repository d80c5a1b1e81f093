"""The types of the objects in `torch.ops`."""

from typing import Any

from torch._refusal import refusing
from torchless.core.dispatch import operators
from torchless.core.dispatch.operators import OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]
HigherOrderOperator = refusing(__name__, "HigherOrderOperator", "write a plain function instead")


class _OpNamespace:
    def __init__(self, name: str) -> None:
        self.name = self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if "name" not in vars(self) or (packet := operators.find(f"{self.name}::{name}")) is None:
            raise AttributeError(f"'_OpNamespace' '{vars(self).get('name')}' object has no attribute '{name}'")
        vars(self)[name] = packet  # where a replay's guard finds it
        return packet

    def __dir__(self) -> list[str]:
        names = {*operators.PACKETS, *(operators.aten_lines() if self.name == "aten" else ())}
        return [name.partition("::")[2] for name in names if name.startswith(f"{self.name}::")]

    def __repr__(self) -> str:
        return f"<module 'torch.ops.{self.name}' from 'torch.ops'>"
