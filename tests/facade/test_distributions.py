import math

import pytest

import torch
from torch import distributions as D

SCALAR = {
    "Normal": lambda a, b: D.Normal(a, b),
    "Cauchy": lambda a, b: D.Cauchy(a, b),
    "Laplace": lambda a, b: D.Laplace(a, b),
    "StudentT": lambda a, b: D.StudentT(a, 1.0, b),
    "Uniform": lambda a, b: D.Uniform(a, a + b),
    "Exponential": lambda a, b: D.Exponential(a),
    "Gamma": lambda a, b: D.Gamma(a, b),
    "Chi2": lambda a, b: D.Chi2(a),
    "Beta": lambda a, b: D.Beta(a, b),
    "Gumbel": lambda a, b: D.Gumbel(a, b),
    "LogNormal": lambda a, b: D.LogNormal(a, b),
    "HalfNormal": lambda a, b: D.HalfNormal(a),
    "HalfCauchy": lambda a, b: D.HalfCauchy(a),
    "Pareto": lambda a, b: D.Pareto(b, a),
    "Weibull": lambda a, b: D.Weibull(b, a),
    "Bernoulli": lambda a, b: D.Bernoulli(logits=a - b),
    "Geometric": lambda a, b: D.Geometric(a / 4),
    "Binomial": lambda a, b: D.Binomial(40, a / 4),
    "NegativeBinomial": lambda a, b: D.NegativeBinomial(a, logits=b),
    "Poisson": lambda a, b: D.Poisson(a * 5),
    "RelaxedBernoulli": lambda a, b: D.RelaxedBernoulli(torch.tensor(2.0), logits=a),
    "ContinuousBernoulli": lambda a, b: D.ContinuousBernoulli(logits=(a - 1.5) * b),
    "FisherSnedecor": lambda a, b: D.FisherSnedecor(b * 2, a * 2),
    "GeneralizedPareto": lambda a, b: D.GeneralizedPareto(b, b, (a - 1.5) / 3),
    "InverseGamma": lambda a, b: D.InverseGamma(a, b),
    "VonMises": lambda a, b: D.VonMises(a, b),
    "Transformed": lambda a, b: D.TransformedDistribution(
        D.Normal(a / 4, b / 4), [D.TanhTransform(), D.AffineTransform(1, -2), D.SoftplusTransform()]
    ),
}
VECTOR = {
    "Categorical": lambda a, b: D.Categorical(logits=torch.stack([a, b])),
    "OneHotCategorical": lambda a, b: D.OneHotCategoricalStraightThrough(a),
    "Multinomial": lambda a, b: D.Multinomial(5, a),
    "RelaxedOneHotCategorical": lambda a, b: D.RelaxedOneHotCategorical(torch.tensor(2.0), a),
    "Dirichlet": lambda a, b: D.Dirichlet(a),
    "Independent": lambda a, b: D.Independent(D.Normal(a, b), 1),
    "Mixture": lambda a, b: D.MixtureSameFamily(D.Categorical(a), D.Normal(a, b)),
    "MultivariateNormal": lambda a, b: D.MultivariateNormal(a, b.diag() + 0.3),
    "MultivariateNormal by precision": lambda a, b: D.MultivariateNormal(a, precision_matrix=b.diag() + 0.3),
    "LowRankMultivariateNormal": lambda a, b: D.LowRankMultivariateNormal(a, torch.stack([a, -b], 1), b),
    "LogisticNormal": lambda a, b: D.LogisticNormal(a, b),
    "LKJCholesky": lambda a, b: D.LKJCholesky(3, a),
    "Wishart": lambda a, b: D.Wishart(a.sum() + 2, b.diag() + 0.3),
}
ALL = SCALAR | VECTOR
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def parameters():
    return torch.tensor([0.6, 1.5, 3.5], requires_grad=True), torch.tensor([2.0, 0.7, 1.2], requires_grad=True)


def where_implemented(function):
    try:
        return function()
    except NotImplementedError:
        return "not implemented"


@pytest.mark.parametrize("name", ALL)
def test_samples_densities_and_moments(name, expect):
    distribution = ALL[name](*parameters())
    sample = distribution.sample((2,))
    found = {
        "sample": sample,
        "log_prob": distribution.log_prob(sample),
        "expanded": distribution.expand((2, *distribution.batch_shape)).sample(),
        "cdf": where_implemented(lambda: distribution.cdf(sample)),
        "icdf": where_implemented(lambda: distribution.icdf(torch.tensor(0.3))),
        "entropy": where_implemented(distribution.entropy),
    }
    for moment in ("mean", "mode", "variance"):
        found[moment] = where_implemented(lambda moment=moment: getattr(distribution, moment))
    expect(found, **CLOSE, strides=False)


@pytest.mark.parametrize("name", ["Normal", "Beta", "Dirichlet", "StudentT", "RelaxedBernoulli", "MultivariateNormal"])
def test_gradients_pass_through_samples(name, expect):
    a, b = parameters()
    sample = ALL[name](a, b).rsample((2,))
    sample.square().sum().backward()
    expect(sample, **CLOSE)
    expect(a.grad, rtol=5e-3, atol=1e-3)  # PyTorch approximates the gamma and beta samples' slopes


PAIRS = [(name, name) for name in ALL if name not in ("Binomial", "Wishart", "Mixture")]


@pytest.mark.parametrize("p, q", [*PAIRS, ("Laplace", "Normal"), ("Gamma", "Exponential"), ("Uniform", "Normal")])
def test_kl_divergence(p, q, expect):
    a, b = parameters()
    expect(where_implemented(lambda: D.kl_divergence(ALL[p](a, b), ALL[q](b, a))), **CLOSE)


def test_invalid_parameters_and_values_are_refused(expect):
    D.Distribution.set_default_validate_args(True)  # under PyTorch, any earlier torch.compile turns it off
    expect.raises(lambda: D.Normal(0.0, -1.0))
    expect.raises(lambda: D.Categorical(logits=torch.tensor([math.nan, 0.0])))
    expect.raises(lambda: D.Bernoulli(0.5, 0.5))
    expect.raises(lambda: D.Gamma(1.0, 1.0).log_prob(torch.tensor(-1.0)))
    expect.raises(lambda: D.Normal(torch.zeros(3), 1.0).log_prob(torch.zeros(2)))
    expect(D.Normal(0.0, -1.0, validate_args=False).mean)
    expect(D.constraints.positive_definite.check(torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 1]]])))


def test_transforms_reach_a_constrained_set_and_come_back(expect):
    x = parameters()[0]
    for constraint in (D.constraints.positive, D.constraints.interval(-1.0, 4.0), D.constraints.real_vector):
        transform = D.biject_to(constraint)
        y = transform(x)
        expect([y, transform.inv(y), transform.log_abs_det_jacobian(x, y)], **CLOSE)


def test_kumaraswamy(expect):
    distribution = D.Kumaraswamy(*parameters())
    sample = distribution.rsample()
    expect([sample, distribution.log_prob(sample), distribution.variance, distribution.entropy()], **CLOSE)


def test_matrices_of_a_low_rank_normal(expect):
    normal = VECTOR["LowRankMultivariateNormal"](*parameters())
    expect([normal.covariance_matrix, normal.scale_tril, normal.precision_matrix], **CLOSE, strides=False)


def test_transforms_that_change_the_shape(expect):
    x = torch.randn(2, 6)
    onto = [D.biject_to(each) for each in (D.constraints.simplex, D.constraints.corr_cholesky)]
    for transform in (*onto, D.ReshapeTransform((6,), (2, 3))):
        y = transform(x)
        expect([y, transform.inv(y), transform.log_abs_det_jacobian(x, y)], **CLOSE, strides=False)
        expect([transform.codomain.check(y), transform.forward_shape(x.shape), transform.inverse_shape(y.shape)])
    expect(D.transform_to(D.constraints.positive_definite)(x[:, :2]), **CLOSE)
    pair = [D.constraints.positive, D.constraints.less_than(0)]
    expect([D.constraints.cat(pair, 1, [2, 4]).check(x), D.constraints.stack(pair).check(x)], strides=False)


def test_a_star_import_takes_what_pytorch_exports(expect):
    """Pyro reads each constraint that it gets in this way."""
    exec("from torch.distributions.constraints import *", names := {})
    expect(sorted(names))
