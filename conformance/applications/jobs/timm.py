"""Runs a feature pyramid, and trains a vision transformer for a step."""

import timm
from timm.models.vision_transformer import VisionTransformer
from timm.optim import create_optimizer_v2

import torch

pictures = torch.randn(2, 3, 32, 32)
features = timm.create_model("mobilenetv3_small_050", features_only=True).eval()(pictures)
model = VisionTransformer(32, 8, num_classes=4, embed_dim=16, depth=1, num_heads=2, drop_path_rate=0.1)
optimizer = create_optimizer_v2(model, "lamb", lr=0.01)
model(pictures).square().mean().backward()
optimizer.step()
results = [features, model.eval()(pictures)]
