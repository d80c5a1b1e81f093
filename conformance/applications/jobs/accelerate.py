"""Trains with accumulation and clipping, and restores a saved state."""

from accelerate import Accelerator

import torch

accelerator, model = Accelerator(gradient_accumulation_steps=2), torch.nn.Linear(4, 2)
loader = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("state")
accelerator.load_state("state")
accelerator.free_memory()
results = model.state_dict()
