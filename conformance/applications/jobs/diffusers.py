"""Saves and loads a pipeline, and draws with it."""

from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

import torch

blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"))
unet = UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
DDPMPipeline(unet, DDPMScheduler()).save_pretrained("pipeline")
pipeline = DDPMPipeline.from_pretrained("pipeline")
results = pipeline(generator=torch.manual_seed(0), num_inference_steps=3, output_type="np").images
