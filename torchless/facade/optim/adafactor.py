"""Adafactor (Shazeer and Stern, 2018), which keeps a matrix's second moment as a row and a column."""

import torch
from torch.optim._rule import AdaptiveRule, Options, State, count_step, counted_state, decayed
from torch.optim.optimizer import ParamsT


class Adafactor(AdaptiveRule):
    _decoupled_weight_decay = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        if beta2_decay > 0 or d < 1:
            raise ValueError(f"Adafactor needs beta2_decay <= 0 and d >= 1, but got {beta2_decay} and {d}")
        super().__init__(
            params,
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
        )

    def _new_state(self, param: torch.Tensor, options: Options) -> State:
        if param.is_complex():
            raise RuntimeError("Adafactor does not support complex parameters")
        if param.ndim < 2:
            return counted_state(param, "variance")
        *batch, rows, columns = param.shape
        return counted_state(param) | {
            "row_var": param.new_zeros((*batch, rows, 1)),
            "col_var": param.new_zeros((*batch, 1, columns)),
        }

    def _update(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        step, (floor, least_scale) = count_step(state), options.eps
        if floor is None:
            floor = torch.finfo(param.dtype).eps
        weight, square = step**options.beta2_decay, grad * grad
        if param.ndim < 2:
            variance = state["variance"].lerp_(square, weight)
        else:
            rows = state["row_var"].lerp_(square.mean(-1, keepdim=True), weight)
            columns = state["col_var"].lerp_(square.mean(-2, keepdim=True), weight)
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
        change = variance.clamp(min=floor * floor).rsqrt() * grad
        rate = max(least_scale, _root_mean_square(param)) * min(options.lr, step**-0.5)
        clip = max(1.0, _root_mean_square(change) / options.d)
        param.copy_(decayed(param, options).add(change, alpha=-rate / clip))


def _root_mean_square(tensor: torch.Tensor) -> float:
    return float(tensor.norm().item() / tensor.numel() ** 0.5)
