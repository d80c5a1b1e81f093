"""torchaudio runs unmodified on the operators that torchless serves for it."""

import itertools

from torchaudio import functional

import torch

POLES = [[1.0, -0.5, 0.2], [2, 0.3, 0.1]]


def test_recursive_filters(device, expect):
    wave, poles = (0.2 * torch.randn(2, 2, 30)).to(device), torch.tensor(POLES, device=device)
    expect([functional.lfilter(wave, poles, poles.flip(1)), functional.overdrive(wave[0])])


def test_the_gradient_of_a_recursive_filter():
    wave, poles = (torch.tensor(each, dtype=torch.double, requires_grad=True) for each in ([[1, 0, -2]] * 2, POLES))
    assert torch.autograd.gradcheck(lambda x, a: functional.lfilter(x, a, a.flip(1), clamp=False), (wave, poles))


def test_forced_alignment_finds_the_likeliest_spelling():
    torch.manual_seed(0)
    scores, wanted = torch.randn(1, 7, 3).log_softmax(2), [1, 1, 2]
    paths = itertools.product(range(3), repeat=7)
    spellings = [path for path in paths if [label for label, _ in itertools.groupby(path) if label] == wanted]
    best = max(spellings, key=lambda path: scores.numpy()[0, range(7), path].sum())
    path, chosen = functional.forced_align(scores, torch.tensor([wanted]))
    assert path.tolist() == [list(best)] and torch.equal(chosen[0], scores[0, range(7), best])
