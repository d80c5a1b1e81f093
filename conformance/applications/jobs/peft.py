"""Trains a LoRA for a step, saves it and merges it."""

from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

import torch

model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
model, tokens = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2)), torch.randint(32, (2, 6))
(loss := model(tokens, labels=tokens).loss).backward()
torch.optim.SGD(model.parameters(), 1.0).step()
model.save_pretrained("adapter")
results = [loss, model.merge_and_unload().eval()(tokens).logits]
