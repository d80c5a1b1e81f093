"""Workloads for speed.py in bfloat16. Without bfloat16 instructions, PyTorch takes up to minutes for a step."""

from collections.abc import Callable

import numpy as np

import torch
from torch import nn

Step = Callable[[int], np.ndarray]


def _noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype="float32"))


def _unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=(160, 320, 640),
        attention_head_dim=(5, 10, 20),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=768,
        use_linear_projection=True,
    )


def _train(model: nn.Module, loss: Callable[[int], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-6)

    def step(i: int) -> np.ndarray:
        (value := loss(i)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return np.array([value.item()])

    return step


def unet_bf16(device: str) -> Step:
    """A guided step of a UNet of half SDXL's width, at 384 px."""
    unet, text = _unet().eval().to(device, torch.bfloat16), _noise(0, 2, 77, 768).to(device, torch.bfloat16)
    return torch.no_grad()(lambda i: unet(_noise(i, 2, 4, 48, 48).to(text), 500, text).sample.float().cpu().numpy())


def lora_autocast_bf16(device: str) -> Step:
    """A LoRA step on `unet_bf16`'s UNet at 256 px, under autocast and with checkpointing."""
    from peft import LoraConfig

    unet, text = _unet().requires_grad_(False).to(device), _noise(0, 1, 77, 768).to(device)
    unet.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    unet.enable_gradient_checkpointing()

    @torch.autocast(device, torch.bfloat16)
    def loss(i: int) -> torch.Tensor:
        return unet(_noise(i, 1, 4, 32, 32).to(device), 500, text).sample.float().square().mean()

    return _train(unet, loss)


def llm_train_bf16(device: str) -> Step:
    """A step of fine-tuning SmolLM2-135M, on two rows of 256 tokens."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    ids = torch.arange(100, 612, device=device).view(2, 256)
    return _train(model.train().to(device), lambda i: model(ids + i, labels=ids + i).loss)
