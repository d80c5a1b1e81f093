"""Sample from a pretrained diffusion model and save the first image as out.png. Nothing here knows of torchless."""

import torch
from diffusers import DDIMPipeline

device = "cuda" if torch.cuda.is_available() else "cpu"
pipe = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").to(device)
pipe(batch_size=4, num_inference_steps=20, generator=torch.manual_seed(0)).images[0].save("out.png")
