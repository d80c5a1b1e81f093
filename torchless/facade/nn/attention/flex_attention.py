"""The names of FlexAttention, which libraries import whether or not they use it. Using it is refused."""

from typing import Any, NamedTuple, NoReturn

from torchless.errors import UnsupportedError

_DEFAULT_SPARSE_BLOCK_SIZE = 128


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} is not supported: FlexAttention needs PyTorch's kernel generator. Use scaled_dot_product_attention "
        'with a mask instead; in transformers, pass attn_implementation="sdpa".'
    )


class AuxRequest(NamedTuple):
    lse: bool = False
    max_scores: bool = False


class BlockMask:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse("BlockMask")


def create_block_mask(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse("create_block_mask")


def flex_attention(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse("flex_attention")
