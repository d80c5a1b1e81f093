"""Adam that steps only the rows of an embedding that were looked up, and only their moments."""

import functools
import weakref
from typing import Any

import torch
from torch.optim._rule import Options, State, UpdateRule
from torch.optim.optimizer import ParamsT
from torchless.core.ops.nn.embedding import sparse_rows

_listed: dict[int, torch.Tensor | None] = {}  # by a weight's id: the rows of its gradient, or None if it is dense


def _watch(param: torch.Tensor) -> None:
    """An embedding's gradient is stored dense, and a row of zeros does not show whether it was looked up."""
    if id(param) not in sparse_rows and param.requires_grad:
        sparse_rows[id(param)] = []
        param.register_hook(functools.partial(_note_rows, weakref.ref(param)))
        for table in (sparse_rows, _listed):
            weakref.finalize(param, table.pop, id(param), None)


def _note_rows(reference: Any, gradient: torch.Tensor) -> None:
    param = reference()
    looked_up, earlier = sparse_rows[id(param)], _listed.get(id(param))
    _listed[id(param)] = rows = gradient.new_zeros(len(param), dtype=torch.bool) if looked_up else None
    while looked_up and rows is not None:
        rows[looked_up.pop()] = True
    if rows is not None and earlier is not None and param.grad is not None:
        rows |= earlier.to(rows.device) & param.grad.any()  # gradients accumulate until they are zeroed


class SparseAdam(UpdateRule):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        if not (lr > 0 and eps > 0):
            raise ValueError(f"lr and eps must be positive, unlike {lr} and {eps}")
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"]:
            if param.is_sparse or param.is_complex():
                raise ValueError("SparseAdam takes only dense, real parameters")
            _watch(param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for param in (param for group in self.param_groups for param in group["params"]):
            _watch(param)
            if "step" in self.state.get(param, ()):
                self.state[param]["step"] = int(self.state[param]["step"])

    def _apply(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        if grad.is_sparse:
            grad = grad.coalesce()
            places, values = tuple(grad.indices()), grad.values()
        elif (rows := _listed.get(id(param))) is None or grad[~rows].any():
            raise RuntimeError("SparseAdam needs sparse gradients, as of Embedding(sparse=True). Use Adam for others.")
        else:
            places = rows.nonzero(as_tuple=True)
            values = grad[places]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        state["step"] += 1
        step, (beta1, beta2) = state["step"], options.betas
        state["exp_avg"][places] = mean = state["exp_avg"][places].lerp(values, 1 - beta1)
        state["exp_avg_sq"][places] = square = state["exp_avg_sq"][places].lerp(values * values, 1 - beta2)
        size = options.lr * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        param[places] -= size * (mean / (square.sqrt() + options.eps))
