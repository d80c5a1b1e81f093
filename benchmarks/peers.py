"""Workloads for speed.py whose reference side is OpenVINO, and ours `torch.compile`. They are named as in workloads.py.

The module is converted once, in float32, for fixed sizes. Only `steady` means anything here.
"""

from collections.abc import Callable

from workloads import RESNET, VIT, Step, noise, sd15_autoencoder

import torch


class _First(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs, return_dict=False)[0]


def _compiled(model: torch.nn.Module, inputs: Callable[[int], tuple[torch.Tensor, ...]]) -> Step:
    if "torchless" in torch.__version__:
        compiled = torch.compile(model.eval())
        return torch.no_grad()(lambda i: compiled(*inputs(i)).numpy())
    import openvino

    with torch.no_grad():
        converted = openvino.convert_model(model.eval(), example_input=inputs(0), input=[x.shape for x in inputs(0)])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    run = openvino.compile_model(converted, "CPU", settings)
    return lambda i: run([x.numpy() for x in inputs(i)])[0]


def _classify(name: str, images: int) -> Step:
    from transformers import AutoModelForImageClassification

    model = _First(AutoModelForImageClassification.from_pretrained(name))
    return _compiled(model, lambda i: (noise(i, images, 3, 224, 224),))


def sd15_unet(device: str) -> Step:
    from diffusers import UNet2DConditionModel

    model = _First(UNet2DConditionModel(cross_attention_dim=768))
    return _compiled(model, lambda i: (noise(i, 2, 4, 32, 32), torch.tensor([900.0 - i]), noise(0, 2, 77, 768)))


def sd15_vae(device: str) -> Step:
    return _compiled(sd15_autoencoder(device).decoder, lambda i: (noise(i, 1, 4, 24, 24),))


def vit(device: str) -> Step:
    return _classify(VIT, 2)


def resnet(device: str) -> Step:
    return _classify(RESNET, 4)
