"""What a pickle names, found without building or calling anything."""

import pickletools
from typing import Any, NamedTuple

_CONSTANTS = ("INT", "LONG", "STRING", "UNICODE")


class Global(NamedTuple):
    module: str
    name: str


class Survey:
    """Follows the stack of the next pickle in `stream`, on which all but names, plain values and tuples are None."""

    def __init__(self, stream: Any) -> None:
        self.globals: list[Global] = []
        self.persistent_ids: list[Any] = []
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            self._step(opcode, argument)

    def _operands(self, kinds: list[Any]) -> list[Any]:
        marked = pickletools.markobject in kinds
        start = self._marks.pop() - kinds.index(pickletools.markobject) if marked else len(self._stack) - len(kinds)
        if start < 0:
            raise ValueError("the pickle's stack is empty")
        self._stack[start:], taken = [], self._stack[start:]
        return taken

    def _step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = opcode.name, self._stack
        if name == "MARK":
            return self._marks.append(len(stack))
        if name.endswith("PUT") or name == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            return None
        if name == "POP" and self._marks[-1:] == [len(stack)]:
            del self._marks[-1]
            return None
        operands, result = self._operands(opcode.stack_before), None
        if name.endswith("GET"):
            result = self._memo[argument]
        elif name in ("GLOBAL", "INST", "STACK_GLOBAL"):
            self.globals.append(result := Global(*(operands if argument is None else argument.split(" ", 1))))
        elif name == "BINPERSID":
            self.persistent_ids += operands
        elif name.startswith("TUPLE"):
            result = tuple(operands)
        elif any(kind in name for kind in _CONSTANTS):
            result = argument
        return stack.extend([result] * len(opcode.stack_after))
