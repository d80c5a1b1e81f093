"""Transforms a volume, and segments it with a sliding window."""

from monai import transforms
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.networks.nets import UNet

import torch

prepare = transforms.Compose(
    [transforms.ScaleIntensity(), transforms.Rotate((0.2, 0, 0)), transforms.Resize((12, 8, 8))]
)
volume = prepare(torch.rand(1, 10, 10, 10))[None]
logits = sliding_window_inference(volume, (8, 8, 8), 1, UNet(3, 1, 1, (4, 8), (2,)))
results = [logits, DiceLoss(sigmoid=True)(logits, volume > 0.5)]
