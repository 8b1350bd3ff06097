"""torch.distributions objects. Oracles: torch's own formulas in float64, and scipy.stats."""

import math

import mpmath
import numpy as np
import pytest
from pytest import approx
from scipy import special, stats
from test_any_pair import INF, beta_kl

import approxkl as akl

torch = pytest.importorskip("torch")
known, tensor = torch.distributions, torch.tensor
pytestmark = pytest.mark.filterwarnings("error::approxkl.distributions.base.ExactnessWarning")


def test_torch_distributions():
    learned = tensor(2.0, requires_grad=True) * 2.5
    assert akl.kl(known.Beta(learned, learned), stats.beta(2, 2)) == approx(beta_kl(5, 5, 2, 2))
    assert akl.kl(known.Poisson(3.0), stats.poisson(5)) == approx(3 * math.log(0.6) + 2)
    assert akl.kl(known.Categorical(tensor([0.5, 0.5])), known.Bernoulli(1.0)) == INF
    assert akl.kl(known.Categorical(logits=tensor([0, -3.4e38])), known.Bernoulli(0.5)) == approx(
        math.log(2)
    )
    squashed = [
        known.TransformedDistribution(known.Normal(mean, 0.5), known.TanhTransform())
        for mean in (0.0, 0.5)
    ]
    assert akl.exact_moments(*squashed, "k1").variance == approx(1, rel=1e-6)
    moved = known.TransformedDistribution(known.Beta(2.0, 3.0), known.AffineTransform(1.0, -2.0))
    assert akl.kl(moved, stats.uniform(-1, 2)) == approx(beta_kl(2, 3, 1, 1))
    parts = known.Normal(tensor([0.0, 1e3]), tensor([1.0, 2**-7]))
    q, p = (
        known.MixtureSameFamily(known.Categorical(tensor(w)), parts)
        for w in ([0.75, 0.25], [0.5, 0.5])
    )
    assert akl.kl(q, p) == approx(special.rel_entr([0.75, 0.25], 0.5).sum())
    policy = known.Independent(known.Normal(torch.zeros(3), tensor([1.0, 2.0, 4.0])), 1)
    assert akl.kl(policy, akl.MultivariateNormal([1, 2, 4], std=[1, 2, 4])) == approx(1.5)
    q, p = known.Dirichlet(tensor([5.0, 5.0])), known.Dirichlet(tensor([2.0, 2.0]))
    row = akl.simulate(q, p, samples=10_000, estimators="k1", rng=0).iloc[0]
    exact = akl.exact_moments(stats.beta(5, 5), stats.beta(2, 2), "k1")
    assert row.true_kl == approx(exact.mean) and abs(row.bias) < 4 * exact.std / 100
    with pytest.raises(ValueError, match="Independent"):
        akl.kl(policy.base_dist, policy.base_dist)


FAMILIES = {
    "Gumbel": lambda v: known.Gumbel(v[0], v[1]),
    "Gamma": lambda v: known.Gamma(v[0], v[1]),
    "LogNormal": lambda v: known.LogNormal(v[0], v[1]),
    "Geometric": lambda v: known.Geometric(logits=v[0]),
    "Binomial": lambda v: known.Binomial(9, logits=v[0]),
    "OneHot": lambda v: known.OneHotCategorical(logits=v),
    "tokens": lambda v: known.Independent(known.Categorical(logits=torch.stack([v, 9 * v])), 1),
    "bits": lambda v: known.Independent(known.Bernoulli(logits=v), 1),
    "LowRank": lambda v: known.LowRankMultivariateNormal(v, v[:, None], v),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_kl_of_float32_parameters_whatever_was_cached(family):
    values = tensor([[1.1, 0.5, 2.0], [1.1015625, 0.5, 2.0]])
    values = (values * 256).round() / 256 if family == "tokens" else values  # 9 × v is exact
    values[1, 0] += 2**-8 * (family == "tokens")
    q, p = map(FAMILIES[family], values)
    expected = float(known.kl_divergence(*map(FAMILIES[family], values.double())))
    for _ in range(2):
        # torch itself rounds logits as it normalises them, by up to 1e-6 in steps of 1e-3.
        is_rounded = family in ("OneHot", "tokens")
        assert akl.kl(q, p) == approx(expected, rel=2e-3 if is_rounded else 1e-6)
        _ = [(one.sample(), one.mean) for one in (q, p)]


def test_zeros_that_torch_clamps_stay_zeros():
    assert akl.kl(known.Binomial(10, tensor(0.3)), known.Binomial(10, tensor(1.0))) == INF
    used = known.Categorical(tensor([0.5, 0.5, 0]))
    assert (
        used.logits[2] > -INF and akl.kl(akl.Categorical([0.3, 0.3, 0.4]), used.expand(())) == INF
    )


def test_a_mixture_has_every_components_support():
    half = known.Categorical(tensor([0.5, 0.5]))
    apart = known.MixtureSameFamily(half, known.Uniform(tensor([0.0, 2]), tensor([1.0, 3])))
    assert akl.kl(apart, known.Uniform(0.0, 3.0)) == approx(math.log(1.5))
    counts = known.MixtureSameFamily(half, known.Binomial(tensor([5.0, 10]), tensor([0.5, 0.5])))
    ten, five = (stats.binom.pmf(np.arange(11), n, 0.5) for n in (10, 5))
    assert akl.kl(stats.binom(10, 0.5), counts) == approx(
        special.rel_entr(ten, (ten + five) / 2).sum()
    )


def test_a_von_mises_lives_on_one_turn():
    expected = np.log(special.i0(2) / special.i0(1)) + special.i1(1) / special.i0(1) * (
        1 - 2 * math.cos(1)
    )
    assert akl.kl(known.VonMises(0.0, 1.0), stats.vonmises(2, loc=1)) == approx(expected)
    assert (
        akl.kl(stats.norm(0, 2), known.VonMises(0.0, 1.0))
        == akl.kl(stats.norm(), stats.vonmises(1))
        == INF
    )


def test_a_squashed_policy_has_the_moments_of_its_gaussian():
    q, p = (
        known.TransformedDistribution(
            known.Independent(known.Normal(mean, 3.0), 1), known.TanhTransform()
        )
        for mean in (torch.zeros(2), tensor([3.0, 0]))
    )
    assert akl.exact_moments(q, p, "k3").variance == approx(math.e - 2)


def test_pairs_that_only_torch_knows():
    sides = [
        known.Independent(kind(torch.zeros(2), 1.0), 1) for kind in (known.Laplace, known.Normal)
    ]
    assert akl.kl(*sides) == approx(2 * akl.kl(stats.laplace(), stats.norm()))
    pareto = known.GeneralizedPareto(0.0, 1.0, 0.25)
    assert akl.kl(pareto, known.Exponential(1.0)) == approx(4 / 3 - 1.25)


def tilted_kl(first, second):
    """Integrate the KL of two densities on [0, 1] in proportion to exp(logit × x)."""
    cuts = [0, 0.01, 0.1, 0.9, 1]
    totals = [mpmath.quad(lambda x, a=a: mpmath.exp(a * x), cuts) for a in (first, second)]
    mean = mpmath.quad(lambda x: x * mpmath.exp(first * x), cuts) / totals[0]
    return float((first - second) * mean + mpmath.log(totals[1] / totals[0]))


@pytest.mark.parametrize("logits", [(-300, 25), (25, -300), (0, 40), (40, 0), (1, -2)])
def test_a_continuous_bernoulli_beyond_torchs_clamp(logits):
    q, p = (known.ContinuousBernoulli(logits=float(logit)) for logit in logits)
    assert akl.kl(q, p) == approx(tilted_kl(*logits))
    row = akl.simulate(q, p, samples=10_000, estimators="k1", rng=0).iloc[0]
    assert abs(row.bias) < 4 * row.exact_std / 100


def coin_kl(first, second):
    logs = [special.log_expit([logit, -logit]) for logit in (first, second)]
    return np.exp(logs[0]) @ (logs[0] - logs[1])


def two_tokens(logits):
    return torch.stack([logits, 0 * logits], -1)


@pytest.mark.parametrize(
    ("family", "oracle"),
    [
        (lambda v: known.ContinuousBernoulli(logits=v), tilted_kl),
        (lambda v: known.Bernoulli(logits=v), coin_kl),
        (lambda v: known.Binomial(3, logits=v), lambda a, b: 3 * coin_kl(a, b)),
        (lambda v: known.Geometric(logits=v), lambda a, b: coin_kl(a, b) / special.expit(a)),
        (
            lambda v: known.OneHotCategorical(logits=two_tokens(20 * v)),
            lambda a, b: coin_kl(20 * a, 20 * b),
        ),
    ],
)
def test_a_product_with_one_factor_that_torch_clamps(family, oracle):
    logits = tensor([[[1, 2], [0.5, -1]], [[0, 1], [40, 2]]], dtype=torch.float64)
    q, p = (known.Independent(family(side), 2) for side in logits)
    assert akl.kl(q, p) == approx(sum(map(oracle, *logits.flatten(1).tolist())))


def test_a_product_that_torchs_formula_wrongly_calls_infinite():
    sides = known.ContinuousBernoulli(logits=torch.ones(2)), known.Uniform(torch.zeros(2), 1.0)
    assert akl.kl(*(known.Independent(side, 1) for side in sides)) == approx(2 * tilted_kl(1, 0))


class HalfOfIt(known.Exponential):
    def log_prob(self, value):
        return super().log_prob(value) - math.log(2)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_density_that_does_not_integrate_to_1_has_no_kl(order, shape):
    sides = [HalfOfIt(torch.ones(shape)), known.Exponential(2 * torch.ones(shape))][::order]
    with pytest.warns(UserWarning, match="unknown for this pair"):
        assert math.isnan(akl.kl(*(known.Independent(s, 1) if shape else s for s in sides)))
