"""Takes a CLIP's loss and its gradient."""

import open_clip

import torch

vision = dict(layers=1, width=16, head_width=8, patch_size=8, image_size=16)
model = open_clip.CLIP(8, vision, dict(width=16, heads=2, layers=1))
features = model(torch.randn(2, 3, 16, 16), open_clip.tokenize(["a cat", "a dog"]))
(loss := open_clip.ClipLoss()(*features)).backward()
results = [features, loss, model.visual.proj.grad]
