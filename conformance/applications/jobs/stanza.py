"""Runs the tagger's recurrent layers and its CRF."""

from stanza.models.common.crf import CRFLoss
from stanza.models.common.hlstm import HighwayLSTM

import torch

packed, _ = HighwayLSTM(4, 3, 2, batch_first=True, bidirectional=True)(torch.randn(2, 5, 4), [5, 3])
scores, _ = torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
padding = torch.arange(5) >= torch.tensor([[5], [3]])
results = [scores, CRFLoss(6)(scores.contiguous(), padding, torch.randint(6, (2, 5)))]
