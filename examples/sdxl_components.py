"""Assemble SDXL from components that are each made empty and then filled from their checkpoints.

    python examples/sdxl_components.py stabilityai/stable-diffusion-xl-base-1.0 --variant fp16 --memory 3GB

`load_checkpoint_and_dispatch` takes one nn.Module. A pipeline is none, so passing it whole fails, on PyTorch too.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch
from diffusers import AutoencoderKL, StableDiffusionXLPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder, or a name on the Hub")
parser.add_argument("--variant", help="of the checkpoint's files, such as fp16")
parser.add_argument("--memory", default="12GB", help="for each component's weights; the rest stay on disk")
parser.add_argument("--prompt", default="a red fox in the snow")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
dtype = torch.float16 if on_gpu else torch.float32
root = Path(
    args.model if Path(args.model).is_dir() else StableDiffusionXLPipeline.download(args.model, variant=args.variant)
)


def checkpoint(folder: Path) -> str:
    """The index of a sharded checkpoint, or else its one file."""
    variant = f".{args.variant}" if args.variant else ""
    found = [*folder.glob(f"*model.safetensors.index{variant}.json"), *folder.glob(f"*model{variant}.safetensors")]
    return str(found[0])


with init_empty_weights():
    parts = {
        "unet": UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(root / "unet")),
        "vae": AutoencoderKL.from_config(AutoencoderKL.load_config(root / "vae")),
        "text_encoder_2": CLIPTextModelWithProjection(CLIPTextConfig.from_pretrained(root / "text_encoder_2")),
    }

with tempfile.TemporaryDirectory() as offload:
    for name, part in parts.items():
        parts[name] = load_checkpoint_and_dispatch(
            part,
            checkpoint(root / name),
            device_map="auto",
            max_memory={0 if on_gpu else "cpu": args.memory},
            no_split_module_classes=part._no_split_modules,
            offload_folder=Path(offload, name),
            dtype=dtype,
        ).eval()
    pipe = StableDiffusionXLPipeline.from_pretrained(root, variant=args.variant, dtype=dtype, **parts)
    pipe.text_encoder.to("cuda" if on_gpu else "cpu")
    pipe(args.prompt, num_inference_steps=args.steps, generator=torch.manual_seed(0)).images[0].save("out.png")
