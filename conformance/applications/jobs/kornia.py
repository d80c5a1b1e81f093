"""Warps, filters and augments a picture."""

import kornia

import torch

picture, corners = torch.rand(1, 3, 16, 16), torch.tensor([[[0.0, 0], [15, 0], [15, 15], [0, 15]]])
matrix = kornia.geometry.get_perspective_transform(corners, corners + torch.rand(1, 4, 2))
results = [
    kornia.geometry.warp_perspective(picture, matrix, (16, 16)),
    kornia.filters.sobel(kornia.filters.gaussian_blur2d(picture, (3, 3), (1.0, 1.0))),
    kornia.color.rgb_to_lab(picture),
    kornia.augmentation.RandomAffine(20, p=1.0)(picture),
]
