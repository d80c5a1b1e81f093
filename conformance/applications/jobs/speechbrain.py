"""Embeds a speaker with ECAPA-TDNN."""

from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

import torch

features = Fbank(n_mels=16)(torch.randn(2, 4000))
model = ECAPA_TDNN(16, lin_neurons=8, channels=[16, 16, 16, 16, 48], attention_channels=8, se_channels=8)
results = [features, model.eval()(features)]
