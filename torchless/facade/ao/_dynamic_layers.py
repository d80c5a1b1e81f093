"""Layers with int8 weights, which round their input to seven bits at each call, as PyTorch's do on x86."""

from typing import NoReturn

import torch
from torch import Tensor, nn
from torch._refusal import refusal
from torch.nn import functional as F
from torchless.core.ops.nn import recurrent
from torchless.core.ops.nn.recurrent import State

_SMALLEST_INPUT_SCALE = 6.1e-5
_LARGEST_HALF = 65504


def _rounded_input(x: Tensor) -> tuple[Tensor, float]:
    """128 levels span the values and zero. The result counts them from zero's."""
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / 127 or 0.1
    if scale < _SMALLEST_INPUT_SCALE:
        low, scale = low * _SMALLEST_INPUT_SCALE / scale, _SMALLEST_INPUT_SCALE
    zero = round(-low / scale)
    return ((x * (1 / scale) + zero).round().clamp(min=0) - zero).clamp(max=127).to(torch.int8), scale


class _Product(nn.Module):
    """With `is_half` the weight is rounded to float16 instead, and the input is left as it is."""

    def __init__(self, weight: Tensor, bias: Tensor | None, is_half: bool) -> None:
        super().__init__()
        weight, scale = weight.detach().float(), None
        if is_half:
            levels = weight.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()
        else:
            scale = (weight.abs().max() / 127.5).clamp(min=torch.finfo(torch.float32).eps)
            levels = (weight * scale.reciprocal()).round().clamp(-128, 127).to(torch.int8)
        self.register_buffer("levels", levels)
        self.register_buffer("scale", scale)
        self.register_buffer("bias", None if bias is None else bias.detach().float())

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype is not torch.float32:
            raise RuntimeError(f"a dynamically quantised layer takes float32, not {x.dtype}")
        x = x.detach()
        if self.scale is None or not x.numel():
            return F.linear(x, self.levels.float(), self.bias)
        levels, scale = _rounded_input(x)
        sums = torch._int_mm(levels.reshape(-1, x.shape[-1]), self.levels.t()).view(*x.shape[:-1], -1)
        return sums * (self.scale * scale) if self.bias is None else sums * (self.scale * scale) + self.bias


class Linear(nn.Module):
    def __init__(self, layer: nn.Linear, is_half: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._packed_params = _Product(layer.weight, layer.bias, is_half)

    def forward(self, x: Tensor) -> Tensor:
        return self._packed_params(x)

    def weight(self) -> NoReturn:
        raise refusal("reading a quantised weight", "read it from the model before quantize_dynamic")

    def bias(self) -> Tensor | None:
        return self._packed_params.bias

    def _get_name(self) -> str:
        return "DynamicQuantizedLinear"

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class _Recurrent(nn.RNNBase):
    def __init__(self, layer: nn.RNNBase, is_half: bool) -> None:
        if layer.proj_size:
            raise refusal("quantize_dynamic of an LSTM with proj_size", "leave it out of qconfig_spec")
        nn.Module.__init__(self)
        for name in "mode input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size".split():
            setattr(self, name, getattr(layer, name))
        self._all_weights = layer._all_weights
        for names in layer._all_weights:
            weights = {name: getattr(layer, name) for name in names[:2]}
            for name, weight in weights.items():
                self.add_module(name, _Product(weight, getattr(layer, name.replace("weight", "bias"), None), is_half))
            # PyTorch's layer starts from random weights and biases, and later draws depend on that.
            for shape in (*(each.shape for each in weights.values()), len(weight), len(weight)):
                torch.randn(shape)

    def _check_input_dtype(self, input: Tensor) -> None:
        """Each product checks it."""

    def _run_layers(self, rows: Tensor, sizes: list[int], state: State) -> tuple[Tensor, State]:
        def sweep_layer(layer: int, rows: Tensor, start: State) -> tuple[Tensor, State]:
            return self._sweep_layer([f"_l{layer}{direction}" for direction in self._directions], rows, sizes, start)

        return recurrent.stacked(sweep_layer, rows, state, self.num_layers, self.dropout, self.training)

    def _sweep_layer(self, suffixes: list[str], rows: Tensor, sizes: list[int], start: State) -> tuple[Tensor, State]:
        def advance(at: int, from_input: Tensor, state: State) -> State:
            return recurrent.step(self.mode, from_input, getattr(self, f"weight_hh{suffixes[at]}")(state[0]), state)

        return recurrent.stepwise(advance, sizes, [getattr(self, f"weight_ih{each}")(rows) for each in suffixes], start)

    def _get_name(self) -> str:
        return f"DynamicQuantized{self.mode}"


class LSTM(_Recurrent): ...


class GRU(_Recurrent): ...
