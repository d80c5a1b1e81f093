"""`functorch`, which comes with PyTorch as the older name of `torch.func`. tensordict imports it."""

import torch
from torch._refusal import refusing
from torch.func import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

__all__ = ["grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp", "vmap"]
__version__ = torch.__version__

for _name in (
    "FunctionalModule",
    "FunctionalModuleWithBuffers",
    "combine_state_for_ensemble",
    "make_functional",
    "make_functional_with_buffers",
):
    globals()[_name] = refusing("functorch", _name, "use functional_call and stack_module_state of torch.func")
