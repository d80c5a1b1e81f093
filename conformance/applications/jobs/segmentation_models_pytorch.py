"""Takes a U-Net's Dice loss."""

import segmentation_models_pytorch as smp

import torch

logits = smp.Unet("resnet18", encoder_weights=None, classes=2).eval()(torch.randn(1, 3, 32, 32))
results = [logits, smp.losses.DiceLoss("multiclass")(logits, torch.randint(2, (1, 32, 32)))]
