"""Adam with Nesterov momentum (Dozat, 2016)."""

import torch
from torch.optim._rule import (
    AdaptiveRule,
    Options,
    State,
    average_square_,
    count_step,
    counted_state,
    decayed,
    host_number,
)
from torch.optim.optimizer import ParamsT


class NAdam(AdaptiveRule):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _new_state(self, param: torch.Tensor, options: Options) -> State:
        return counted_state(param, "exp_avg", "exp_avg_sq") | {"mu_product": host_number(1)}

    def _update(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        step, (beta1, beta2) = count_step(state), options.betas
        mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (at * options.momentum_decay)) for at in (step, step + 1))
        product = state["mu_product"].mul_(mu).item()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        spread = (average_square_(state["exp_avg_sq"], grad, beta2) / (1 - beta2**step)).sqrt() + options.eps
        moved = torch.addcdiv(decayed(param, options), grad, spread, value=-options.lr * (1 - mu) / (1 - product))
        param.copy_(torch.addcdiv(moved, mean, spread, value=-options.lr * next_mu / (1 - product * next_mu)))
