"""Which ops autocast runs in which precision, and the interceptor that casts their arguments."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from torchless.core.forms import registry
from torchless.core.tensor import Tensor, dtypes


class _State(threading.local):
    def __init__(self) -> None:
        self.enabled: set[str] = set()
        self.dtypes = {"cpu": dtypes.bfloat16, **dict.fromkeys(("cuda", "mps", "xpu"), dtypes.float16)}
        self.outer: list[tuple[dtypes.dtype, bool]] = []  # what each open region replaced
        self.interception: contextlib.ExitStack | None = None  # open while any device is enabled


state = _State()

_PRODUCTS = """
    linear matmul rmatmul linalg_matmul mm bmm addmm addbmm baddbmm einsum linalg_vecdot linalg_multi_dot prelu conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention inner
"""
_LOSSES = """
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss mse_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss nll_loss poisson_nll_loss smooth_l1_loss
    soft_margin_loss triplet_margin_loss cross_entropy cdist prod
"""
_ON_CPU = {
    "narrow": f"{_PRODUCTS} tensordot",
    "float32": f"""{_LOSSES} binary_cross_entropy ctc_loss grid_sample avg_pool3d max_pool3d adaptive_avg_pool3d
        adaptive_max_pool3d max_unpool2d max_unpool3d polar quantile nanquantile stft trace view_as_complex cholesky
        cholesky_inverse cholesky_solve inverse pinverse qr svd triangular_solve linalg_cholesky linalg_cholesky_ex
        linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv linalg_inv_ex linalg_lstsq
        linalg_matrix_rank linalg_qr linalg_solve linalg_svd linalg_svdvals fft_fft fft_fft2 fft_fftn fft_ifft
        fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn fft_irfft fft_irfft2 fft_irfftn fft_hfft fft_ihfft pad""",
    "widest": "cat stack index_copy",
}
_ON_GPU = {
    "narrow": f"{_PRODUCTS} mv addmv addr chain_matmul",
    "float32": f"""{_LOSSES} acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 reciprocal rtruediv rsqrt pow
        rpow softplus softmax log_softmax logsumexp sum cumsum cumprod norm linalg_vector_norm linalg_matrix_norm dist
        pdist renorm cosine_similarity layer_norm group_norm rms_norm interpolate upsample upsample_bilinear
        upsample_nearest normalize softmin square pairwise_distance""",
    "widest": "addcdiv addcmul atan2 bilinear cross dot vdot tensordot grid_sample index_put scatter_add",
    "unsafe": "binary_cross_entropy",
}
_GPU_POLICIES, _CPU_POLICIES = (
    {name: policy for policy, names in table.items() for name in names.split()} for table in (_ON_GPU, _ON_CPU)
)


@functools.cache
def _policy(op_name: str, device_type: str) -> str | None:
    owner, _, name = op_name.rpartition(".")
    if owner in ("torch.linalg", "torch.fft"):
        name = f"{owner.removeprefix('torch.')}_{name}"
    elif name.startswith("__"):
        name = name.strip("_")
    return (_CPU_POLICIES if device_type == "cpu" else _GPU_POLICIES).get(name)


def _contracts(equation: Any, *_: Any) -> bool:
    if not isinstance(equation, str):
        return True
    terms, arrow, output = equation.partition("->")
    shared = {label for label in terms if label.isalpha() and sum(label in term for term in terms.split(",")) > 1}
    return bool(shared - set(output) if arrow else shared)


def _mirrors(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    return mode in ("reflect", "replicate")


# On the CPU, PyTorch casts for only some of the ops that these two expand to.
_CPU_CONDITIONS: dict[str, Callable[..., bool]] = {"einsum": _contracts, "pad": _mirrors}


def _is_eligible(value: Any, device_type: str) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype.is_floating_point
        and value.dtype is not dtypes.float64
        and value.device.type == device_type
    )


def cast(value: Any, device_type: str, dtype: dtypes.dtype) -> Any:
    """Converts the eligible tensors in a value, or in its lists, tuples and dictionaries."""
    if type(value) in (list, tuple):
        return type(value)(cast(item, device_type, dtype) for item in value)
    if type(value) is dict:
        return {key: cast(item, device_type, dtype) for key, item in value.items()}
    return value.to(dtype) if _is_eligible(value, device_type) else value


def intercept(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for device_type in state.enabled:
        policy = _policy(function.op_name, device_type)
        if policy is None or kwargs.get("out") is not None or kwargs.get("dtype") is not None:
            continue
        if (
            device_type == "cpu"
            and (condition := _CPU_CONDITIONS.get(function.__name__))
            and not condition(*args, **kwargs)
        ):
            continue
        values = [item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) in (list, tuple) else [arg])]
        present = {value.dtype for value in values if _is_eligible(value, device_type)}
        if policy == "unsafe" and present:
            raise RuntimeError(f"{function.op_name} is unsafe to autocast. Use its form that takes logits.")
        wide = policy == "float32" or (policy == "widest" and dtypes.float32 in present)
        args, kwargs = cast((args, kwargs), device_type, dtypes.float32 if wide else state.dtypes[device_type])
    # The op may run a program's own kernel or hook, whose regions must not close the interception that it is under.
    outer, state.interception = state.interception, None
    try:
        return function(*args, **kwargs)
    finally:
        _stop_intercepting()
        state.interception = outer


def _stop_intercepting() -> None:
    if state.interception is not None:
        state.interception.close()
        state.interception = None


def follow_switches() -> None:
    """Intercepts ops if autocast is on for any device, and otherwise not."""
    if not state.enabled:
        _stop_intercepting()
    elif state.interception is None:
        state.interception = contextlib.ExitStack()
        state.interception.enter_context(registry.intercepting(intercept))
