"""Recognises an upscaler from its file, and runs it."""

from spandrel import ModelLoader
from spandrel.architectures.Compact import Compact

import torch

torch.save(Compact(num_feat=8, num_conv=2, upscale=2).state_dict(), "upscaler.pth")
results = ModelLoader().load_from_file("upscaler.pth").eval()(torch.rand(1, 3, 8, 8))
