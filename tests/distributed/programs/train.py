"""An ordinary accelerate script. However many ranks share the batches, it writes the same weights to argv[1]."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator, DistributedDataParallelKwargs

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

options = DistributedDataParallelKwargs(bucket_cap_mb=1e-4)  # several buckets
accelerator = Accelerator(gradient_accumulation_steps=2, kwargs_handlers=[options])
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(32, 4), torch.randn(32, 2))
torch.manual_seed(accelerator.process_index)  # the first rank's weights must win
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
loader = DataLoader(dataset, 8 // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()

with accelerator.no_sync(model):
    loss = model(torch.full((4,), float(accelerator.process_index))).sum()
with accelerator.trigger_sync_in_backward(model):
    accelerator.backward(loss)
assert len(accelerator.gather(next(model.parameters()).grad.sum()).unique()) == 1

with accelerator.split_between_processes(["a", "b", "c"]) as share:
    result = {"prompts": share, "device": str(accelerator.device)}
result["weights"] = [value for param in model.parameters() for value in param.flatten().tolist()]
Path(sys.argv[1], f"{accelerator.process_index}_of_{accelerator.num_processes}.json").write_text(json.dumps(result))
accelerator.end_training()
