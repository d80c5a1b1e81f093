"""The names of FlexAttention, which libraries import whether or not they use it. Using it is refused."""

from typing import NamedTuple

from torch._refusal import refusing

_DEFAULT_SPARSE_BLOCK_SIZE = 128
_ADVICE = (
    "FlexAttention needs PyTorch's kernel generator. Use scaled_dot_product_attention with a mask instead; in "
    'transformers, pass attn_implementation="sdpa".'
)


class AuxRequest(NamedTuple):
    lse: bool = False
    max_scores: bool = False


BlockMask = refusing(__name__, "BlockMask", _ADVICE)
create_block_mask = refusing(__name__, "create_block_mask", _ADVICE)
flex_attention = refusing(__name__, "flex_attention", _ADVICE)
