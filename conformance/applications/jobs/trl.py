"""Fine-tunes a Llama with `SFTTrainer`."""

from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import torch

words = Tokenizer(models.WordLevel({str(index): index for index in range(32)}, "0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
LlamaForCausalLM(config).save_pretrained("llama")
data = Dataset.from_dict({"input_ids": torch.randint(3, 32, (4, 6)).tolist()})
arguments = SFTConfig("out", max_steps=2, per_device_train_batch_size=2, bf16=False, report_to=[])
trainer = SFTTrainer("llama", arguments, train_dataset=data, processing_class=tokenizer)
results = [trainer.train().training_loss, trainer.model.lm_head.weight]
