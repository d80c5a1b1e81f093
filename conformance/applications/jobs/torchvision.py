"""Augments a picture, takes a ResNet's gradient, and prunes boxes."""

from torchvision import models, ops
from torchvision.transforms import v2

import torch

augment = v2.Compose([v2.RandomResizedCrop(32), v2.ColorJitter(0.2, 0.2), v2.RandomRotation(10)])
pictures, model = augment(torch.rand(2, 3, 40, 40)), models.resnet18(num_classes=4).eval()
(logits := model(pictures)).sum().backward()
corners = torch.rand(8, 2) * 8
results = [logits, model.fc.weight.grad, ops.nms(torch.cat([corners, corners + 10], 1), torch.rand(8), 0.4)]
