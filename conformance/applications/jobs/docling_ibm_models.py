"""Runs the encoder and the decoder of the table model."""

from docling_ibm_models.tableformer.models.table04_rs.transformer_rs import Tag_Transformer

import torch

model = Tag_Transformer("cpu", 8, [0], 16, 1, 1, 2, n_heads=2, dim_ff=32).eval()
with torch.no_grad():
    memory = model._encoder(torch.randn(4, 1, 16))
    results = model._decoder(model._positional_encoding(model._embedding(torch.tensor([[1], [2]]))), memory)
