"""Dynamic quantisation, and the marks that a float model carries for a static one, which is refused."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch._refusal import refusal
from torch.ao._dynamic_layers import GRU, LSTM, Linear

_DYNAMIC: dict[type, Any] = {nn.Linear: Linear, nn.LSTM: LSTM, nn.GRU: GRU}
_CELLS = (nn.LSTMCell, nn.GRUCell, nn.RNNCell)


class _Stub(nn.Module):
    def __init__(self, qconfig: Any = None) -> None:
        super().__init__()
        if qconfig:
            self.qconfig = qconfig

    def forward(self, x: Tensor) -> Tensor:
        return x


class QuantStub(_Stub): ...


class DeQuantStub(_Stub): ...


def quantize_dynamic(
    model: nn.Module, qconfig_spec: Any = None, dtype: Any = torch.qint8, mapping: Any = None, inplace: bool = False
) -> nn.Module:
    """`qconfig_spec` is a set of layers' classes and names. Each stands for all the layers inside it too."""
    if mapping is not None or not isinstance(qconfig_spec, set | None):
        raise refusal("quantize_dynamic with a QConfig or a mapping", "pass a set of layers' classes or names")
    if dtype is not torch.qint8 and dtype is not torch.float16:
        raise refusal(f"quantize_dynamic to {dtype}", "use torch.qint8 or torch.float16")
    chosen = {*_DYNAMIC, *_CELLS} if qconfig_spec is None else qconfig_spec
    model = model if inplace else copy.deepcopy(model)

    def replacements(parent: nn.Module, path: str, is_chosen: bool) -> list[tuple[nn.Module, str, nn.Module]]:
        is_chosen, found = is_chosen or path in chosen or type(parent) in chosen, []
        for name, child in parent.named_children():
            inner, kind = f"{path}.{name}" if path else name, type(child)
            if not (is_chosen or inner in chosen or kind in chosen):
                found += replacements(child, inner, False)
            elif kind in _DYNAMIC:
                layer = _DYNAMIC[kind](child, is_half=dtype is torch.float16)
                layer._forward_pre_hooks, layer._forward_hooks = child._forward_pre_hooks, child._forward_hooks
                found.append((parent, name, layer))
            elif kind in (*_CELLS, nn.Embedding, nn.EmbeddingBag):
                raise refusal(f"quantize_dynamic of {kind.__name__}", "leave it out of qconfig_spec")
            else:
                found += replacements(child, inner, True)
        return found

    for parent, name, layer in replacements(model, "", False):  # all are made first, so that a refusal changes nothing
        setattr(parent, name, layer)
    return model.eval()
