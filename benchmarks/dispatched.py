"""Times a narrow Llama that accelerate has put on two stand-in GPUs, generating with and without torch.compile.

TORCHLESS=1 TORCHLESS_DEVICE=CPU TORCHLESS_DEVICE_COUNT=2 python benchmarks/dispatched.py
"""

import time

from accelerate import dispatch_model
from transformers import LlamaConfig, LlamaForCausalLM

import torch

LAYERS = 32
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, vocab_size=256, eos_token_id=None, **sizes)).eval()
places = {f"model.layers.{layer}": 2 * layer // LAYERS for layer in range(LAYERS)}
model = dispatch_model(model, places | {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1})
model.generation_config.update(cache_implementation="static", disable_compile=True, max_new_tokens=48)
forwards = {"eager": model.forward, "compiled": torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)}
seconds, tokens = {name: [] for name in forwards}, {}
for step in range(6):
    for name, model.forward in forwards.items():
        began = time.perf_counter()
        tokens[name] = model.generate(torch.arange(step, step + 8, device="cuda:0")[None]).tolist()
        seconds[name].append(time.perf_counter() - began)
    if tokens["eager"] != tokens["compiled"]:
        raise RuntimeError("The tokens differ")
eager, compiled = map(min, seconds.values())
print(f"48 tokens: {eager:.3f} s eagerly and {compiled:.3f} s compiled ({compiled / eager:.2f})")
