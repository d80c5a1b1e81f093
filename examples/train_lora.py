"""Teach the pretrained CIFAR-10 DDPM to draw stripes, by training a LoRA on its attention layers.

    python examples/train_lora.py --steps 40
    mpiexec -n 2 python examples/train_lora.py --steps 40

It is an ordinary accelerate script, and runs on PyTorch too.
"""

import argparse

from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DModel
from peft import LoraConfig, get_peft_model

import torch
from torch.utils.data import DataLoader

MODEL = "google/ddpm-cifar10-32"
BATCH = 2


def stripes(count: int) -> torch.Tensor:
    """Images of two random colours, in vertical stripes two pixels wide."""
    colours = torch.rand(count, 3, 1, 2) * 2 - 1
    return colours.repeat_interleave(2, dim=3).repeat(1, 1, 32, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a LoRA for the CIFAR-10 DDPM.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", help="a folder for the adapter")
    options = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    scheduler = DDPMScheduler.from_pretrained(MODEL)
    unet = UNet2DModel.from_pretrained(MODEL).requires_grad_(False)
    unet = get_peft_model(unet, LoraConfig(r=8, lora_alpha=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    optimizer = torch.optim.AdamW([param for param in unet.parameters() if param.requires_grad], lr=1e-2)
    held_out = stripes(BATCH).to(accelerator.device)
    loader = DataLoader(stripes(options.steps * BATCH * accelerator.num_processes), BATCH, shuffle=True)
    unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)

    def loss_on(images: torch.Tensor, seed: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(images.shape, generator=generator).to(images.device)
        timesteps = torch.randint(100, 500, (len(images),), generator=generator).to(images.device)
        return torch.nn.functional.mse_loss(
            unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample, noise
        )

    @torch.no_grad()
    def report(step: int) -> None:
        accelerator.print(f"step {step:3d}  held-out loss {loss_on(held_out, seed=0).item():.5f}")

    report(0)
    for step, images in enumerate(loader, start=1):
        accelerator.backward(loss_on(images, seed=step * accelerator.num_processes + accelerator.process_index))
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == options.steps:
            report(step)
    if options.output and accelerator.is_main_process:
        accelerator.unwrap_model(unet).save_pretrained(options.output)
    accelerator.end_training()


if __name__ == "__main__":
    main()
