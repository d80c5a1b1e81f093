"""A GPU without float64, as Apple's and many of OpenCL's are. The CPU does that arithmetic for it."""

import pytest
from environments import run_python

from torchless.engine.backends import discovery

PROGRAM = """
import sys, warnings
from diffusers.models.transformers.transformer_flux import FluxPosEmbed
from tinygrad import dtypes
import torch
from torchless.engine.backends import discovery

gpu = discovery.gpus()[0]
gpu.supports, gpu.other_type = lambda dtype: dtype != dtypes.float64, "mps"
torch.manual_seed(0), torch.set_grad_enabled(False), warnings.simplefilter("always")
embed, ids = FluxPosEmbed(10000, [4, 4]), torch.arange(18.0).view(9, 2) * 100
for device, tolerance in (("cuda", 1e-7), ("mps", 1e-3)):  # for mps, diffusers itself takes float32
    torch.testing.assert_close([y.cpu() for y in embed(ids.to(device))], embed(ids), atol=tolerance, rtol=0)

def others(x, at):
    x[1, 2:] *= 3
    return x @ x.T, x.cumsum(1), x.index_add(0, at, x[at]), x.sort().values, (x * 1j).exp().sum()

x, at = torch.randn(3, 5, dtype=torch.float64), torch.tensor([1, 1, 2])
torch.testing.assert_close([y.cpu() for y in others(x.cuda(), at.cuda())], others(x, at), rtol=1e-13, atol=1e-13)
assert not any("double" in source for source in gpu._programs)
"""


def test_the_rotary_embedding_of_flux_runs_by_either_name_of_the_device_and_says_so_once(device):
    pytest.importorskip("diffusers")
    if device == "cpu" or discovery.gpus()[0].is_host:
        pytest.skip("needs TORCHLESS_DEVICE to name a GPU's back end")
    result = run_python("-c", PROGRAM, TORCHLESS="1")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("runs float64 arithmetic") == 1
