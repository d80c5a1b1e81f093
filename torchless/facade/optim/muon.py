"""Muon (Jordan and others, 2024): momentum whose matrix is made nearly orthogonal before each step."""

import torch
from torch.optim._rule import Options, State, UpdateRule, decayed
from torch.optim.optimizer import ParamsT


class Muon(UpdateRule):
    _decoupled_weight_decay = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"Adjust learning rate function {adjust_lr_fn} is not supported")
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        if other := [param.shape for param in self._all_params() if param.ndim != 2]:
            raise ValueError(f"Muon only supports 2D parameters, but one has the size {other[0]}")

    def _apply(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        if param.is_complex():
            raise RuntimeError("Muon does not support complex parameters")
        if not state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        mean = state["momentum_buffer"].lerp_(grad, 1 - options.momentum)
        direction = _orthogonalised(grad.lerp(mean, options.momentum) if options.nesterov else mean, options)
        rows, columns = param.shape
        like_adamw = options.adjust_lr_fn == "match_rms_adamw"
        scale = 0.2 * max(rows, columns) ** 0.5 if like_adamw else max(1, rows / columns) ** 0.5
        param.copy_(decayed(param, options).add(direction, alpha=-options.lr * scale))


def _orthogonalised(matrix: torch.Tensor, options: Options) -> torch.Tensor:
    """Newton-Schulz iterations, in bfloat16 and on the side whose Gram matrix is smaller."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if is_tall else matrix).bfloat16()
    wide = wide / wide.norm().clamp(min=options.eps)
    linear, cubic, quintic = options.ns_coefficients
    for _ in range(options.ns_steps):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide
