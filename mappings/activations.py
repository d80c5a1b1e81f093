"""The elementwise activation functions."""

from tinygrad import UOp

from torchless.mappings.declare import gradient, pointwise
from torchless.mappings.elementary import exp


@pointwise("sigmoid", "sigmoid_", "torch.special.expit", "torch.nn.functional.sigmoid", promote="float")
@gradient(lambda grad, result, input: grad * (1 - result) * result)
def sigmoid(input: UOp) -> UOp:
    return 1 / (1 + exp(-input))


@pointwise("torch.nn.functional.silu", kinds="f", inplace_flag=True)
@gradient(lambda grad, result, input: grad * sigmoid(input) * (1 + input * (1 - sigmoid(input))))
def silu(input: UOp) -> UOp:
    return input / (1 + exp(-input))


@pointwise("relu", "relu_", "torch.relu_", "torch.nn.functional.relu", kinds="if", inplace_flag=True)
@gradient(lambda grad, result, input: ((result < 0) | result.eq(0)).where(0, grad))
def relu(input: UOp) -> UOp:
    return (input < 0).where(0, input)
