"""FlexAttention, against PyTorch's uncompiled form."""

import pytest

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_scores_are_modified_and_masked(expect):
    query, key, value, slopes = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8), torch.rand(4)
    starts = torch.tensor([0, 2])  # the second sample's first queries see no key
    mask = create_block_mask(lambda b, h, q, k: (k <= q) & (k >= starts[b]), 2, None, 5, 6, device="cpu")

    def sloped(score, b, h, q, k):
        return score.tanh() + slopes[h] * (k - q)

    expect([mask.shape, mask.BLOCK_SIZE, flex_attention(query, key, value, sloped, mask, enable_gqa=True)])
    expect.raises(lambda: flex_attention(query, key, value))
    expect.raises(lambda: flex_attention(key, key, value, block_mask=mask))
