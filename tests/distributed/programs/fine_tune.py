"""An ordinary accelerate script: `fine_tune.py FOLDER LAST_STEP` goes on from FOLDER's checkpoint, if there is one."""

import sys
from pathlib import Path

from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

import torch
from torch.utils.data import DataLoader

folder, last_step = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator(gradient_accumulation_steps=2)
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 25, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=31, tie_word_embeddings=True, use_cache=False, **sizes))
loader = DataLoader(torch.randint(31, (96, 8)), 12 // accelerator.num_processes)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

first_step = int((folder / "step").read_text()) if (folder / "step").exists() else 0
if first_step:
    accelerator.load_state(folder / "state")
for ids in list(loader)[2 * first_step : 2 * last_step]:
    with accelerator.accumulate(model):
        accelerator.backward(model(ids, labels=ids).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

accelerator.save_state(folder / "state")
accelerator.save(accelerator.get_state_dict(model), folder / "weights.pt")
if accelerator.is_main_process:
    (folder / "step").write_text(str(last_step))
accelerator.end_training()
