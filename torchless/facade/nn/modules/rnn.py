"""Recurrent layers and their single steps."""

import math
import warnings
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn import init
from torch.nn.modules._layer import new_parameter, settings
from torch.nn.modules.module import Module
from torchless.core.ops.nn import recurrent
from torchless.core.ops.nn.recurrent import State
from torchless.mappings.kernels.common.rnn_cells import WEIGHTS_GATES

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]


def _plain_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"Unknown nonlinearity '{nonlinearity}'. Select from 'tanh' or 'relu'.")
    return f"RNN_{nonlinearity.upper()}"


def _weight_names(layers: int, directions: tuple[str, ...], has_bias: bool, projects: bool) -> list[str | None]:
    """In the order of `recurrent.run_layers`."""
    kinds = {"weight_ih": True, "bias_ih": has_bias, "weight_hh": True, "bias_hh": has_bias, "weight_hr": projects}
    suffixes = [f"_l{layer}{direction}" for layer in range(layers) for direction in directions]
    return [kind + suffix if exists else None for suffix in suffixes for kind, exists in kinds.items()]


class _Recurrent(Module):
    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size > 0 else 0
        for weight in self.parameters():
            init.uniform_(weight, -bound, bound)

    def _check_features(self, input: Tensor, *ranks: int) -> None:
        if input.dim() not in ranks:
            expected = " or ".join(f"{rank}D" for rank in ranks)
            raise ValueError(f"{type(self).__name__}: Expected input to be {expected}, got {input.dim()}D instead")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got {input.shape[-1]}"
            )

    def _first_state(self, hx: Any, like: Tensor, shapes: list[tuple[int, ...]]) -> State:
        if hx is None:
            return tuple(like.new_zeros(shape) for shape in shapes)
        state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        if len(state) != len(shapes):
            raise RuntimeError(f"Expected {len(shapes)} hidden states, got {len(state)}")
        for part, shape in zip(state, shapes):
            if part.shape != shape:
                raise RuntimeError(f"Expected hidden size {shape}, got {list(part.shape)}")
        return state

    def _describe(self, **defaults: Any) -> str:
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *settings(self, **defaults)])


class RNNBase(_Recurrent):
    _old_defaults = {"proj_size": 0}

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size, self.num_layers = mode, input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self._check_settings()
        self.dropout = float(dropout)
        gates, width = WEIGHTS_GATES[mode] * hidden_size, proj_size or hidden_size
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            shapes: dict[str, Any] = {"weight_ih": (gates, width * len(self._directions) if layer else input_size)}
            shapes["weight_hh"] = (gates, width)
            if bias:
                shapes.update(bias_ih=gates, bias_hh=gates)
            if proj_size:
                shapes.update(weight_hr=(proj_size, hidden_size))
            for direction in self._directions:
                self._all_weights.append([f"{role}_l{layer}{direction}" for role in shapes])
                for name, shape in zip(self._all_weights[-1], shapes.values()):
                    self.register_parameter(name, new_parameter(shape, device, dtype))
        self.reset_parameters()

    def _check_settings(self) -> None:
        if self.mode not in WEIGHTS_GATES:
            raise ValueError(f"Unrecognized RNN mode: {self.mode}")
        if isinstance(self.dropout, bool) or not isinstance(self.dropout, Real) or not 0 <= self.dropout <= 1:
            raise ValueError("dropout should be a number in range [0, 1]")
        for name, kind in (("bias", bool), ("batch_first", bool), ("input_size", int), ("hidden_size", int)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} should be of type {kind.__name__}, got: {type(getattr(self, name)).__name__}")
        for name in ("input_size", "hidden_size", "num_layers"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be greater than zero")
        if self.proj_size and self.mode != "LSTM":
            raise ValueError("only an LSTM can have a proj_size")
        if not 0 <= self.proj_size < self.hidden_size:
            raise ValueError("proj_size has to be smaller than hidden_size, and not negative")
        if self.dropout and self.num_layers == 1:
            warnings.warn(
                "dropout applies between recurrent layers, so it needs num_layers greater than 1", stacklevel=4
            )

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def __getstate__(self) -> dict[str, Any]:
        """With the flat lists that PyTorch expects when it unpickles the layer."""
        names = [name for names in self._all_weights for name in names]
        flat = {"_flat_weights_names": names, "_flat_weights": [self._parameters.get(name) for name in names]}
        return super().__getstate__() | flat

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        groups = state.get("all_weights") or self._all_weights
        if not isinstance(groups[0][0], str):  # the first releases listed the parameters themselves
            names = {id(parameter): name for name, parameter in self._parameters.items()}
            groups = [[names[id(parameter)] for parameter in group] for group in groups]
        self._all_weights = groups

    def flatten_parameters(self) -> None:
        """Nothing to do: only cuDNN wants the weights in one block."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, Tensor):
            output, state = self._run_padded(input, hx)
        else:
            output, state = self._run_packed(input, hx)
        return output, state if self.mode == "LSTM" else state[0]

    def __start(self, hx: Any, like: Tensor, batch: tuple[int, ...]) -> State:
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: 2 if self.mode == "LSTM" else 1]
        return self._first_state(hx, like, [(len(self._all_weights), *batch, width) for width in widths])

    def _check_input_dtype(self, input: Tensor) -> None:
        if input.dtype != self.weight_hh_l0.dtype and not torch.is_autocast_enabled(input.device.type):
            raise ValueError(f"input must have the type {self.weight_hh_l0.dtype}, got type {input.dtype}")

    def _run_padded(self, input: Tensor, hx: Any) -> tuple[Tensor, State]:
        self._check_features(input, 2, 3)
        self._check_input_dtype(input)
        if input.dim() == 2:
            state = tuple(part[:, None] for part in self.__start(hx, input, ()))
            output, state = self.__run(input, [1] * len(input), state)
            return output, tuple(part[:, 0] for part in state)
        input = input.transpose(0, 1) if self.batch_first else input
        steps, batch, _ = input.shape
        output, state = self.__run(input.flatten(0, 1), [batch] * steps, self.__start(hx, input, (batch,)))
        output = output.unflatten(0, (steps, batch))
        return output.transpose(0, 1) if self.batch_first else output, state

    def _run_packed(self, packed: Any, hx: Any) -> tuple[Any, State]:
        def reorder(state: State, order: Tensor | None) -> State:
            return state if order is None else tuple(part.index_select(1, order) for part in state)

        self._check_features(packed.data, 2)
        sizes = packed.batch_sizes.tolist()
        state = reorder(self.__start(hx, packed.data, (sizes[0],)), packed.sorted_indices)
        output, state = self.__run(packed.data, sizes, state)
        return packed._replace(data=output), reorder(state, packed.unsorted_indices)

    def __run(self, rows: Tensor, sizes: list[int], state: State) -> tuple[Tensor, State]:
        """Run every layer over `rows`, which holds `sizes[t]` sequences, longest first, for each time step t."""
        if not sizes:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")

        return self._run_layers(rows, sizes, state)

    def _run_layers(self, rows: Tensor, sizes: list[int], state: State) -> tuple[Tensor, State]:
        names = _weight_names(self.num_layers, self._directions, self.bias, bool(self.proj_size))
        weights, dropout = [name and getattr(self, name) for name in names], self.dropout if self.training else 0
        out, *last = recurrent.run_layers(rows, self.mode, tuple(sizes), self.num_layers, dropout, *state, *weights)
        return out, tuple(last)

    def extra_repr(self) -> str:
        return self._describe(proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False)


class RNN(RNNBase):
    """Layers of Elman's recurrent network. It returns the last layer's outputs and each layer's final state."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(_plain_mode(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


_OPTIONS = "self, input_size, hidden_size, num_layers=1, bias=True, batch_first=False, dropout=0.0, bidirectional=False"


class LSTM(RNNBase):
    """Layers of long short-term memory. It returns the last layer's outputs and each layer's final `(h, c)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)

    vars(__init__)["__text_signature__"] = f"({_OPTIONS}, proj_size=0, device=None, dtype=None)"


class GRU(RNNBase):
    """Layers of gated recurrent units. It returns the last layer's outputs and each layer's final state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)

    vars(__init__)["__text_signature__"] = f"({_OPTIONS}, *, device=None, dtype=None)"


class RNNCellBase(_Recurrent):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool, num_chunks: int, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        gates = num_chunks * hidden_size
        self.register_parameter("weight_ih", new_parameter((gates, input_size), device, dtype))
        self.register_parameter("weight_hh", new_parameter((gates, hidden_size), device, dtype))
        self.register_parameter("bias_ih", new_parameter(gates, device, dtype, bias))
        self.register_parameter("bias_hh", new_parameter(gates, device, dtype, bias))
        self.reset_parameters()

    def _advance(self, mode: str, input: Tensor, hx: Any) -> State:
        self._check_features(input, 1, 2)
        for part in () if hx is None else (hx,) if isinstance(hx, Tensor) else hx:
            if part.dim() not in (1, 2):
                raise ValueError(f"{type(self).__name__}: Expected hidden to be 1D or 2D, got {part.dim()}D instead")
        state = self._first_state(hx, input, [(*input.shape[:-1], self.hidden_size)] * (2 if mode == "LSTM" else 1))
        return recurrent.step(
            mode, F.linear(input, self.weight_ih, self.bias_ih), F.linear(state[0], self.weight_hh, self.bias_hh), state
        )

    def extra_repr(self) -> str:
        return self._describe(bias=True)


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._advance(_plain_mode(self.nonlinearity), input, hx)[0]

    def extra_repr(self) -> str:
        return self._describe(bias=True, nonlinearity="tanh")


class LSTMCell(RNNCellBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, WEIGHTS_GATES["LSTM"], device, dtype)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        return self._advance("LSTM", input, hx)


class GRUCell(RNNCellBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, WEIGHTS_GATES["GRU"], device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._advance("GRU", input, hx)[0]
