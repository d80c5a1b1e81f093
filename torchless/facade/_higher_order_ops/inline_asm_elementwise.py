"""torchao imports this for its block-scaled formats."""

from torch._refusal import refusing

inline_asm_elementwise = refusing(__name__, "inline_asm_elementwise", "write the formula with torch functions")
