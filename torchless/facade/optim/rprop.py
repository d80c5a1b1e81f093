"""Resilient backpropagation (Riedmiller and Braun, 1993), which follows only the gradient's sign."""

import torch
from torch.optim._rule import AdaptiveRule, Options, State, count_step, counted_state
from torch.optim.optimizer import ParamsT


class Rprop(AdaptiveRule):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Invalid eta values: {etas[0]}, {etas[1]}")
        super().__init__(
            params,
            lr=lr,
            etas=etas,
            step_sizes=step_sizes,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )

    def _new_state(self, param: torch.Tensor, options: Options) -> State:
        size = complex(options.lr, options.lr) if param.is_complex() else options.lr
        return counted_state(param, "prev") | {"step_size": torch.full_like(param, size)}

    def _update(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        count_step(state)
        (shrink, grow), size, agreement = options.etas, state["step_size"], grad * state["prev"]
        resized = torch.where(agreement > 0, size * grow, torch.where(agreement < 0, size * shrink, size))
        size.copy_(resized.clamp(*options.step_sizes))
        # Where the sign has flipped, the last step went too far, and this one is skipped.
        followed = state["prev"].copy_(grad.masked_fill(agreement < 0, 0))
        param.addcmul_(followed.sign(), size, value=-1)
