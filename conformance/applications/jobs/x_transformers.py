"""Takes a decoder's loss, and generates."""

from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

import torch

decoder = Decoder(dim=16, depth=1, heads=2, rotary_pos_emb=True, attn_flash=True)
model = AutoregressiveWrapper(TransformerWrapper(num_tokens=32, max_seq_len=16, attn_layers=decoder))
(loss := model(tokens := torch.randint(32, (2, 6)))).backward()
results = [loss, model.generate(tokens, 3)]
