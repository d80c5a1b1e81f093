"""Times what torch.compile costs: the calls up to the first replay, and calls that cannot be replayed.

TORCHLESS=1 python benchmarks/recording.py

Run it twice, since the first run also compiles kernels.
"""

import random
import time
from collections.abc import Callable

from diffusers import UNet2DConditionModel
from transformers import LlamaConfig, LlamaForCausalLM

import torch

UP_TO_FIRST_REPLAY = 4


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def best_of_each(*calls: Callable[[], object]) -> list[float]:
    rounds = [[seconds(call) for call in calls] for _ in range(40)]
    return [min(times) for times in zip(*rounds, strict=True)]


def warm_up(name: str, call: Callable[[], object]) -> None:
    (eager,), compiled = best_of_each(call), torch.compile(call)
    times = [seconds(compiled) / eager for _ in range(UP_TO_FIRST_REPLAY)]
    each = ", ".join(f"{ratio:.1f}" for ratio in times)
    print(f"{name}: the first calls take {each} eager ones, which adds {sum(times) - len(times):.1f}")


def with_new_lengths(model: Callable[[torch.Tensor], object], calls: int = 2000) -> float:
    """Over the same Python with `is_compiling()` true, under which transformers takes another path."""
    plain, compiled, lengths = torch.compile(model, backend="eager"), torch.compile(model), random.Random(0)
    totals = [0.0, 0.0]
    for _ in range(calls):
        plain(prompt := torch.zeros(1, lengths.randrange(2, 150), dtype=torch.long))
        torch.cpu.synchronize()
        for at, function in enumerate((plain, compiled)):
            totals[at] += seconds(lambda: (function(prompt), torch.cpu.synchronize()))  # noqa: B023
    return totals[1] / totals[0]


def branches_on_data() -> torch.Tensor:
    x = torch.ones(256)
    for _ in range(50):
        x = x * 0.9 if x.sum() > 200 else x + 1
    return x


torch.set_grad_enabled(False)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=32, vocab_size=256, use_cache=False, **sizes)).eval()
unet = UNet2DConditionModel(block_out_channels=(8,) * 4, norm_num_groups=2, attention_head_dim=2, cross_attention_dim=8)
tokens, image, step, text = torch.arange(8)[None], torch.randn(2, 4, 16, 16), torch.tensor(1), torch.randn(2, 7, 8)
warm_up("Llama", lambda: llama(tokens).logits)
warm_up("UNet", lambda: unet(image, step, text).sample)
plain, declined = best_of_each(branches_on_data, torch.compile(branches_on_data))
print(f"A function that cannot be replayed takes {declined / plain:.2f} of its eager time")
short = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, vocab_size=256, use_cache=False, **sizes)).eval()
print(f"Prompts of random lengths take {with_new_lengths(short):.2f} of their eager time")
