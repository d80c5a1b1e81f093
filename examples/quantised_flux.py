"""Run a transformer of FLUX's width in float32, in NF4 and from GGUF files. Its weights are random.

pip install bitsandbytes gguf
python examples/quantised_flux.py --blocks 1 --tokens 256
"""

import argparse
import tempfile
import time
from pathlib import Path

import gguf
import torch
from bitsandbytes.nn import Linear4bit
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--blocks", type=int, default=1, help="of each kind. FLUX has 19 double and 38 single ones")
parser.add_argument("--heads", type=int, default=24, help="of 128 channels each")
parser.add_argument("--tokens", type=int, default=256, help="of the image")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
shapes = {"hidden_states": (1, args.tokens, 64), "encoder_hidden_states": (1, 32, 4096), "pooled_projections": (1, 768)}
shapes |= {"timestep": (1,), "img_ids": (args.tokens, 3), "txt_ids": (32, 3)}
inputs = {name: torch.rand(shape).to(device) for name, shape in shapes.items()}


@torch.no_grad()
def report(name: str, model: torch.nn.Module, exact: torch.Tensor | None = None) -> torch.Tensor:
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        result = model.to(device)(**inputs).sample.float().cpu()
        seconds.append(time.perf_counter() - began)
    size = sum(weight.nbytes for weight in model.state_dict().values()) / 2**20
    error = "" if exact is None else f", {(result - exact).norm() / exact.norm():.1%} from float32"
    print(f"{name:8}{size:6.0f} MiB of weights, {min(seconds):.2f} s a step{error}")
    return result


def in_nf4(model: torch.nn.Module) -> torch.nn.Module:
    """diffusers' BitsAndBytesConfig does the same, but only where there is a GPU."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            small = Linear4bit(layer.in_features, layer.out_features, compress_statistics=False, quant_type="nf4")
            small.load_state_dict(layer.state_dict())
            model.set_submodule(name, small.to(device))
    return model


def write_gguf(model: torch.nn.Module, path: Path, kind: gguf.GGMLQuantizationType) -> None:
    writer = gguf.GGUFWriter(path, "flux")
    for name, weight in model.state_dict().items():
        own = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(weight.cpu().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


with tempfile.TemporaryDirectory() as folder:
    original = FluxTransformer2DModel(
        num_layers=args.blocks, num_single_layers=args.blocks, num_attention_heads=args.heads
    ).eval()
    original.save_pretrained(folder)
    exact = report("float32", original)

    report("NF4", in_nf4(FluxTransformer2DModel.from_pretrained(folder)), exact)

    for kind in (gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0):
        write_gguf(original, path := Path(folder, f"{kind.name}.gguf"), kind)
        settings = {"config": folder, "quantization_config": GGUFQuantizationConfig(torch.float32)}
        report(kind.name, FluxTransformer2DModel.from_single_file(str(path), **settings), exact)
