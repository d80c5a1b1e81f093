"""Decodes noise with an untrained Whisper."""

import whisper

import torch

model = whisper.Whisper(whisper.ModelDimensions(80, 50, 16, 2, 1, 51865, 16, 16, 2, 2))
torch.nn.init.normal_(model.decoder.positional_embedding)
mel = whisper.log_mel_spectrogram(torch.randn(16000))
decoded = whisper.decode(model, mel, whisper.DecodingOptions(language="en", fp16=False, sample_len=4))
results = [mel, decoded.tokens, decoded.avg_logprob]
