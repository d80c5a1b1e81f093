"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

import torch
from torch.optim._rule import AdaptiveRule, Options, State, count_step, counted_state, host_number, scaled
from torch.optim.optimizer import ParamsT


class ASGD(AdaptiveRule):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )

    def _new_state(self, param: torch.Tensor, options: Options) -> State:
        return counted_state(param) | {
            "eta": host_number(options.lr),
            "mu": host_number(1),
            "ax": torch.zeros_like(param),
        }

    def _update(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        step, rate = count_step(state), state["eta"].item()
        param.copy_(scaled(param, 1 - options.lambd * rate).add(grad, alpha=-rate))
        state["ax"].lerp_(param, state["mu"].item())
        state["eta"].fill_(options.lr / (1 + options.lambd * options.lr * step) ** options.alpha)
        state["mu"].fill_(1 / max(1, step - options.t0))
