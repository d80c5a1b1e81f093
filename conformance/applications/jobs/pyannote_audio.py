"""Segments noise with an untrained model."""

from pyannote.audio.core.task import Problem, Resolution, Specifications
from pyannote.audio.models.segmentation import PyanNet

import torch

model = PyanNet(lstm={"hidden_size": 8, "num_layers": 1})
model.specifications = Specifications(Problem.MULTI_LABEL_CLASSIFICATION, Resolution.FRAME, 0.25, classes=["a", "b"])
model.build()
results = model.eval()(torch.randn(1, 1, 4000))
