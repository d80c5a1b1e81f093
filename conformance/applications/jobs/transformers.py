"""Trains a Llama with `Trainer`, saves and loads it, and generates."""

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import torch

config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model, tokens = LlamaForCausalLM(config), torch.randint(3, 32, (4, 6))
arguments = TrainingArguments("out", max_steps=2, per_device_train_batch_size=2, learning_rate=1e-3, report_to=[])
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
loss = trainer.train().training_loss
trainer.save_model("model")
model = LlamaForCausalLM.from_pretrained("model")
results = [loss, model(tokens).logits, model.generate(tokens[:1], max_new_tokens=4, do_sample=True)]
