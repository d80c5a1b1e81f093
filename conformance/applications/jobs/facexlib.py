"""Runs an untrained face detector."""

from facexlib.detection.retinaface import RetinaFace

import torch

results = RetinaFace("mobile0.25", device="cpu")(torch.randn(1, 3, 64, 64))
