"""Touches each part that PyInstaller cannot find by itself. `.ci/check-frozen` compares what it prints."""

import importlib.metadata

import torchaudio
import torchvision

import torch
from torch.distributed.pipelining import PipelineStage
from torch.nn.functional import conv_tbc

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 2))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    (loss := model(torch.randn(4, 3, 8, 8)).square().mean()).backward()
    optimizer.step()
print(torch.__version__, importlib.metadata.version("torch"), loss.item())
print(PipelineStage.__name__, conv_tbc.__name__, torch.optim.lr_scheduler.StepLR.__name__)
print(torch.compile(lambda x: x.sin() + 1)(torch.ones(2)), torch.ops.aten.add.Tensor(torch.ones(1), 1))

picture = torch.randint(256, (3, 4, 4), dtype=torch.uint8)
print(torchvision.io.decode_image(torchvision.io.encode_png(picture)).equal(picture))
print(torchvision.ops.nms(torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 3]]), torch.rand(2), 0.5))
print(torchaudio.functional.lowpass_biquad(torch.rand(4), 16000, 1000))
