"""Layers, initialisers and nn.utils: the same seed gives PyTorch's weights, outputs and gradients."""

import copy

import pytest

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, rnn

LOOSE = {"rtol": 1e-4, "atol": 2e-5}  # several layers of float32 sums, in another order than PyTorch's
LAYERS = {
    "conv_reflect": (lambda: nn.Conv1d(3, 2, 2, padding="same", padding_mode="reflect"), (1, 3, 4)),
    "conv_transpose": (lambda: nn.ConvTranspose1d(2, 2, 2, stride=2, output_padding=1), (1, 2, 2)),
    "batch_norm": (lambda: nn.BatchNorm1d(3, momentum=None), (2, 3, 2)),
    "instance_norm": (lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True), (2, 2, 3)),
    "prelu": (lambda: nn.PReLU(3), (2, 3)),
    "rnn": (lambda: nn.RNN(2, 2, nonlinearity="relu"), (3, 2)),
    "gru": (lambda: nn.GRU(2, 2, num_layers=2, dropout=0.5, batch_first=True), (1, 3, 2)),
    "lstm": (lambda: nn.LSTM(2, 3, bidirectional=True, proj_size=1), (2, 1, 2)),
    "lstm_cell": (lambda: nn.LSTMCell(2, 2), (1, 2)),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(3, 2)), (1, 3)),
    "weight_norm_hook": (lambda: nn.utils.weight_norm(nn.Linear(3, 2), dim=None), (1, 3)),
    "spectral_norm": (lambda: parametrizations.spectral_norm(nn.Linear(3, 2)), (1, 3)),
    "spectral_norm_hook": (lambda: nn.utils.spectral_norm(nn.Linear(3, 2)), (1, 3)),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(3, 2)), (1, 3)),
    "cayley": (lambda: parametrizations.orthogonal(nn.Linear(2, 2), orthogonal_map="cayley"), (1, 2)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_training_step(name, expect):
    make, shape = LAYERS[name]
    layer = make()
    result = layer(torch.randn(shape))
    output = result[0] if isinstance(result, tuple) else result
    (output * torch.randn(output.shape)).sum().backward()
    expect([repr(layer), result, dict(layer.named_buffers())], **LOOSE)
    expect({name: param.grad for name, param in layer.named_parameters()}, **LOOSE)


INITIALISERS = {
    "xavier_normal": nn.init.xavier_normal_,
    "kaiming_uniform": lambda x: nn.init.kaiming_uniform_(x, mode="fan_out", nonlinearity="relu"),
    "trunc_normal_wide": lambda x: nn.init.trunc_normal_(x, a=-1, b=1),
    "trunc_normal_tail": lambda x: nn.init.trunc_normal_(x, a=1, b=2),
    "orthogonal": nn.init.orthogonal_,
    "sparse": lambda x: nn.init.sparse_(x, 0.5),
    "eye": nn.init.eye_,
    "dirac": lambda x: nn.init.dirac_(x.view(4, 1, 3), groups=2),
}


@pytest.mark.parametrize("name", INITIALISERS)
def test_initialiser_draws_the_same_numbers(name, expect):
    expect([INITIALISERS[name](torch.empty(3, 4)), torch.rand(1)])


@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_with_masks_and_extra_keys(need_weights, expect):
    layer = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, batch_first=True)
    inputs = torch.randn(1, 2, 4), torch.randn(1, 3, 3), torch.randn(1, 3, 4)
    padding, mask = torch.tensor([[False, False, True]]), torch.eye(2, 3, dtype=torch.bool)
    expect(layer(*inputs, padding, need_weights, mask))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_transformer_and_the_zeros_that_its_encoder_leaves_in_padding(expect):
    model = nn.Transformer(4, 2, 1, 1, 4, batch_first=True).eval()
    source, target, padding = torch.randn(1, 3, 4), torch.randn(1, 2, 4), torch.tensor([[False, False, True]])
    expect(model(source, target, tgt_mask=model.generate_square_subsequent_mask(2)), **LOOSE)
    with torch.no_grad():
        expect(model.encoder(source, src_key_padding_mask=padding), **LOOSE)


def test_packed_sequences_run_to_their_own_lengths(expect):
    sequences = [torch.randn(length, 2) for length in (1, 3, 2)]
    packed = rnn.pack_sequence(sequences, enforce_sorted=False)
    output, state = nn.GRU(2, 1, bidirectional=True)(packed, torch.randn(2, 3, 1))
    expect([list(packed), state, rnn.pad_packed_sequence(output, True, -1.0, 4), rnn.unpack_sequence(packed)])
    expect(rnn.pad_sequence(sequences, padding_side="left"))
    expect.raises(lambda: rnn.pack_sequence(sequences))


def test_adaptive_softmax(expect):
    layer, x = nn.AdaptiveLogSoftmaxWithLoss(4, 6, [2, 4], div_value=2.0), torch.randn(3, 4)
    expect([list(layer(x, torch.tensor([0, 3, 5]))), layer.log_prob(x), layer.predict(x)])


def test_gradient_clipping(expect):
    layer = nn.Linear(2, 2)
    layer(torch.randn(3, 2)).sum().backward()
    expect([nn.utils.clip_grad_norm_(layer.parameters(), 1.0), layer.weight.grad.clone()])
    nn.utils.clip_grad_value_(layer.parameters(), 0.1)
    expect(layer.weight.grad)


def test_parametrization_loads_old_keys_and_can_be_removed(expect):
    layer = parametrizations.weight_norm(nn.Linear(2, 2, bias=False))
    layer.load_state_dict({"weight_g": torch.ones(2, 1), "weight_v": torch.randn(2, 2)})
    twin = copy.deepcopy(layer)
    with parametrize.cached():
        assert layer.weight is layer.weight
    expect(twin.weight)
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear
    expect(dict(layer.state_dict()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_functional_call_leaves_the_module_alone(expect):
    layer, x = nn.Linear(2, 1), torch.ones(2)
    expect([nn.utils.stateless.functional_call(layer, {"weight": torch.ones(1, 2)}, x), layer(x)])


def test_skip_init_draws_nothing(expect):
    expect([list(nn.utils.skip_init(nn.Linear, 2, 3).weight.shape), torch.rand(1)])


def test_fused_batch_norm(expect):
    conv, norm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)
    norm(torch.randn(3, 2))
    expect(dict(nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval()).state_dict()))


def test_causal_bias_aligns_to_the_last_key(expect):
    from torch.nn.attention.bias import causal_lower_right

    query, key = torch.randn(1, 1, 2, 2), torch.randn(1, 1, 3, 2)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expect(nn.functional.scaled_dot_product_attention(query, key, key, causal_lower_right(2, 3)))


def test_prunings_add_up_and_can_be_made_permanent(expect):
    from torch.nn.utils import prune

    first, second = torch.nn.Linear(5, 4), torch.nn.Linear(4, 2)
    prune.random_unstructured(first, "weight", amount=0.2)
    prune.ln_structured(first, "weight", amount=1, n=2, dim=0)
    prune.random_structured(first, "weight", amount=0.4, dim=1)
    prune.global_unstructured([(first, "weight"), (second, "weight")], prune.L1Unstructured, amount=0.3)
    second(first(torch.ones(5))).sum().backward()
    expect([first.state_dict(), second.weight, first.weight_orig.grad, prune.is_pruned(first)])
    expect([prune.remove(first, "weight").state_dict(), prune.is_pruned(first)])
    expect.raises(lambda: prune.l1_unstructured(first, "bias", amount=5))
