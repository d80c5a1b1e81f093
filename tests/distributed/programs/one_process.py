"""DataParallel, on three GPUs."""

from cases import CLOSE, network, noise

import torch
from torch import nn
from torch.testing import assert_close


class Reporting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, *, scale):
        return {"y": self.layers(x) * scale, "gpus": (torch.full((1,), x.device.index, device=x.device), None)}


for rows, gpus in ((5, [0, 1, 2]), (2, [0, 1])):
    alone, spread = Reporting(), nn.DataParallel(Reporting(), output_device=1)
    expected, result = alone(noise(rows, 8), scale=2), spread(noise(rows, 8).cpu(), scale=2)
    assert (result["gpus"][0].tolist(), result["y"].device.index) == (gpus, 1)
    assert_close(result["y"].to(0), expected["y"], **CLOSE)
    (result["y"].square().sum().to(0) + expected["y"].square().sum()).backward()
    assert_close([param.grad for param in spread.parameters()], [param.grad for param in alone.parameters()], **CLOSE)
print("passed")
