"""Upscales with Real-ESRGAN's network."""

from basicsr.archs.rrdbnet_arch import RRDBNet

import torch

results = RRDBNet(3, 3, num_feat=8, num_block=1, num_grow_ch=4)(torch.rand(1, 3, 8, 8))
