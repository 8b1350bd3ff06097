"""Other libraries' distributions, and users' own. Oracles: mpmath quadrature, and formulas."""

import functools
import math
import warnings

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import approxkl as akl
from approxkl.distributions.adapters import Mixture

INF = math.inf
FORMULAS = {"k1": lambda d: -d, "k2": lambda d: d * d / 2, "k3": lambda d: mp.expm1(d) - d}
pytestmark = pytest.mark.filterwarnings("error::approxkl.distributions.base.ExactnessWarning")


def normal(mean, std):
    return lambda x: -(((x - mean) / std) ** 2) / 2 - mp.log(std * mp.sqrt(2 * mp.pi))


def student(df):
    with mp.workdps(40):
        level = -mp.log(mp.sqrt(df) * mp.beta(0.5, df / 2))
    return lambda x: level - (df + 1) / 2 * mp.log1p(x * x / df)


def laplace(mean, scale):
    return lambda x: -abs(x - mean) / scale - mp.log(2 * scale)


def beta(a, b):
    with mp.workdps(40):
        level = -mp.log(mp.beta(a, b))
    return lambda x: level + (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x)


def beta_kl(a, b, c, d):
    slopes = special.digamma([a, b, a + b]) @ [a - c, b - d, c + d - a - b]
    return special.betaln(c, d) - special.betaln(a, b) + slopes


def gamma_kl(a, s, b, t):
    shapes = (a - b) * special.digamma(a) - special.gammaln(a) + special.gammaln(b)
    return shapes + b * math.log(t / s) + a * (s / t - 1)


def laplace_kl(gap, scale, other):
    return math.log(other / scale) + (gap + scale * math.exp(-gap / scale)) / other - 1


LINE = [-1e9, -1e4, -100, -10, -3, 0, 0.5, 3, 10, 100, 1e4, 1e9]


@pytest.mark.parametrize(
    ("q", "p", "logq", "logp", "cuts", "infinite"),
    [
        (stats.norm(), stats.t(3), normal(0, 1), student(3), LINE, {"k3"}),
        (stats.t(10), akl.Normal(0.5, 1), student(10), normal(0.5, 1), LINE, set()),
        (stats.t(5), stats.norm(), student(5), normal(0, 1), LINE, {"k2"}),
        (stats.laplace(), stats.laplace(0.5, 1.5), laplace(0, 1), laplace(0.5, 1.5), LINE, set()),
        (stats.beta(5, 5), stats.beta(2, 2), beta(5, 5), beta(2, 2), [0, 0.5, 1], {"k3"}),
        (stats.beta(2, 2), stats.beta(5, 4), beta(2, 2), beta(5, 4), [0, 0.5, 1], set()),
        (stats.beta(0.5, 0.6), stats.uniform(), beta(0.5, 0.6), beta(1, 1), [0, 0.5, 1], set()),
    ],
)
@mp.workdps(30)
def test_moments_match_mpmath(q, p, logq, logp, cuts, infinite):
    @functools.cache  # every integral has the same nodes
    def at(x):
        logprob = logq(x)
        return mp.exp(logprob), logp(x) - logprob

    for name, formula in FORMULAS.items():

        def moment(order, formula=formula):
            return mp.quad(lambda x: at(x)[0] * formula(at(x)[1]) ** order, cuts)

        found, mean = akl.exact_moments(q, p, name), moment(1)
        variance = INF if name in infinite else float(moment(2) - mean**2)
        assert [found.mean, found.variance] == approx([float(mean), variance], rel=1e-7), name


@pytest.mark.parametrize(
    ("q", "p", "expected"),
    [
        (stats.laplace(0, 1e-9), stats.laplace(1, 1), laplace_kl(1, 1e-9, 1)),
        (stats.laplace(1e6, 1e-3), stats.laplace(-1e6, 1), laplace_kl(2e6, 1e-3, 1)),
        (stats.laplace(), stats.laplace(1e-5, 1), 1e-5 + math.expm1(-1e-5)),
        (stats.cauchy(), stats.cauchy(1e9, 1e-4), math.log((1.0001**2 + 1e18) / 4e-4)),
        (stats.beta(0.05, 0.1), stats.beta(2, 3), beta_kl(0.05, 0.1, 2, 3)),
        (stats.beta(1e5, 2), stats.beta(0.3, 0.3), beta_kl(1e5, 2, 0.3, 0.3)),
        (stats.beta(0.5, 2, 1e3, 0.1), stats.beta(3, 1, 1e3, 0.1), beta_kl(0.5, 2, 3, 1)),
        (stats.gamma(0.01), stats.gamma(3, scale=1e4), gamma_kl(0.01, 1, 3, 1e4)),
        (stats.gamma(1e6, scale=1e-12), stats.expon(), gamma_kl(1e6, 1e-12, 1, 1)),
        (stats.lognorm(10), stats.lognorm(5, scale=math.e), math.log(0.5) + 101 / 50 - 0.5),
        (stats.levy(), stats.levy(scale=1.1), 0.05 - math.log(1.1) / 2),  # its logpdf underflows
        (stats.pareto(0.1), stats.pareto(2), math.log(0.05) + 19),
        (stats.uniform(1e6, 2**-10), stats.uniform(0, 2**21), 31 * math.log(2)),
        (stats.uniform(0, 1), stats.uniform(1e-3, 1), INF),
        (stats.norm(30), stats.expon(), INF),
        (stats.t(2), stats.norm(), INF),
        (stats.cauchy(), stats.laplace(), INF),
        (stats.t(3), stats.t(3), 0),
        (stats.poisson(3), stats.poisson(5), 3 * math.log(0.6) + 2),
        (stats.poisson(1e6), stats.poisson(2e6), 1e6 * (1 - math.log(2))),
        (
            stats.geom(1e-7),
            stats.geom(2e-7),
            (1e7 - 1) * math.log1p(1e-7 / (1 - 2e-7)) - math.log(2),
        ),
        (stats.binom(10, 0.3), stats.binom(10, 0.5), 10 * special.rel_entr([0.3, 0.7], 0.5).sum()),
        (stats.poisson(1), stats.binom(50, 0.02), INF),
        (akl.Categorical([0.5, 0.5]), stats.poisson(1), 1 - math.log(2)),
        (
            stats.zipf(1.5),
            stats.zipf(3),
            float(mp.log(mp.zeta(3) / mp.zeta(1.5)) - 1.5 * mp.zeta(1.5, 1, 1) / mp.zeta(1.5)),
        ),
        (
            stats.rv_discrete(values=([0.5, 7.25], [0.5, 0.5])),
            stats.rv_discrete(values=([0.5, 7.25, 9], [0.25, 0.25, 0.5])),
            math.log(2),
        ),
        (
            stats.rv_histogram(([1, 0, 1], [0, 1, 2, 3])),
            stats.rv_histogram(([1, 0, 3], [0, 1, 2, 3])),
            math.log(4 / 3) / 2,
        ),
        (stats.uniform(0, 3), stats.rv_histogram(([1, 0, 3], [0, 1, 2, 3])), INF),
        (
            Mixture([akl.Normal(0, 1), akl.Normal(1e6, 1e-3)], [1 - 1e-5, 1e-5]),
            Mixture([akl.Normal(0, 1), akl.Normal(1e6, 1e-3)], [0.5, 0.5]),
            special.rel_entr([1 - 1e-5, 1e-5], 0.5).sum(),
        ),
    ],
)
def test_the_kl_of_narrow_distant_and_bounded_pairs(q, p, expected):
    assert akl.kl(q, p) == approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("q", "p", "chi2"),
    [
        (
            stats.beta(3.9, 2),
            stats.beta(2, 2),
            36 * special.beta(3.9, 2) * special.beta(0.1, 2) - 1,
        ),
        (
            stats.beta(2, 3.9),
            stats.beta(2, 2),
            36 * special.beta(3.9, 2) * special.beta(0.1, 2) - 1,
        ),
        (stats.beta(2, 4), stats.beta(2, 2), INF),
        (stats.laplace(), stats.laplace(0, 1.99), 1 / (1.99 * 0.01) - 1),
        (stats.laplace(), stats.laplace(0, 2), INF),
        (stats.pareto(3.9), stats.pareto(2), 4 / 3.9 / 0.1 - 1),
        (stats.pareto(4), stats.pareto(2), INF),
        (stats.poisson(2), stats.poisson(12), math.expm1(50)),
        (stats.poisson(2), stats.geom(0.5, loc=-1), INF),
        (stats.zipf(3), stats.zipf(2), INF),
    ],
)
def test_each_side_of_the_point_where_a_variance_diverges(q, p, chi2):
    assert (akl.exact_moments(q, p, "k3").variance == INF) == (chi2 == INF)
    expected = (akl.kl(q, p) + akl.kl(p, q)) / chi2
    assert akl.best_coefficient(q, p) == approx(expected, rel=1e-6, abs=0)


def test_mass_outside_q_is_the_bias_of_k3():
    for q, p, outside in [
        (stats.uniform(-1, 2), stats.norm(), 2 * stats.norm.sf(1)),
        (stats.binom(4, 0.5), stats.poisson(2), stats.poisson.sf(4, 2)),
    ]:
        for k3 in ("k3", lambda a, b: akl.k3(a, b)):
            assert akl.exact_moments(q, p, k3).bias == approx(-outside, rel=1e-7)
        assert akl.best_coefficient(q, p) == 0


def test_signs_samplers_entropy_and_draws_needed():
    q, p = stats.expon(), stats.expon(scale=0.5)  # log r = log 2 − x
    assert akl.exact_moments(q, p, "k1").prob_negative == approx(0.5, rel=1e-7)
    stale = akl.exact_moments(q, p, "k1", sampler=stats.uniform(0, 2))
    assert [stale.bias, stale.variance] == approx([0, 1 / 3], abs=1e-8)
    assert akl.entropy(stats.t(3)) == approx(stats.t(3).entropy())
    needed = akl.samples_needed(q, p, "k1", relative_error=0.1)
    assert needed == math.ceil(100 / (1 - math.log(2)) ** 2)


def test_the_newer_scipy_interface():
    if not hasattr(stats, "Binomial"):
        pytest.skip("it needs SciPy 1.16")
    gamma = stats.make_distribution(stats.gamma)
    assert akl.kl(stats.Normal(mu=1, sigma=1), stats.Normal()) == 0.5
    assert akl.kl(2 * gamma(a=3), stats.expon()) == approx(gamma_kl(3, 2, 1, 1))
    assert akl.kl(stats.Binomial(n=10, p=0.3), stats.binom(10, 0.5)) == approx(0.822828785)
    apart = stats.Mixture([stats.Uniform(a=0, b=1), stats.Uniform(a=3, b=4)], weights=[0.5, 0.5])
    assert akl.exact_moments(apart, stats.uniform(0, 4), "k3").mean == approx(math.log(2) - 0.5)
    assert akl.kl(stats.uniform(0, 4), apart) == INF


class Shifted:
    """A user's own Gaussian, of any dimension."""

    def __init__(self, mean):
        self.mean = np.array(mean, float)

    def sample(self, shape, *, rng):
        return self.mean + rng.standard_normal((*shape, *self.mean.shape))

    def logprob(self, x):
        each = stats.norm.logpdf(x - self.mean)
        return each.sum(axis=-1) if self.mean.ndim else each


class Scaled(Shifted):
    def logprob(self, x):
        return -((x - self.mean) ** 2) / 2  # without the constant


class Exponential:
    def sample(self, shape, *, rng):
        return rng.exponential(size=shape)

    def logprob(self, x):
        return np.log(np.exp(-x) * (x >= 0))  # which also underflows


class Words:
    def __init__(self, chance):
        self.chances = {"yes": chance, "no": 1 - chance}

    def sample(self, shape, *, rng):
        return list(rng.choice(list(self.chances), shape, p=list(self.chances.values())))

    def logprob(self, x):
        return [math.log(self.chances[word]) for word in x]


def test_a_users_own_distribution_over_numbers_is_integrated():
    assert akl.exact_moments(Shifted(0), stats.norm(1), "k3").variance == approx(math.e - 2)
    assert akl.kl(stats.gamma(3), Exponential()) == approx(gamma_kl(3, 1, 1, 1))
    assert akl.exact_moments(Exponential(), stats.laplace(), "k3").bias == approx(-0.5)
    assert akl.kl(stats.norm(5), Exponential()) == INF


@pytest.mark.parametrize(
    ("q", "p"),
    [
        (Shifted([0, 0]), Shifted([1, 0])),
        (Shifted(0), Scaled(1)),
        (stats.uniform(1000, 1), Exponential()),
        (Words(0.5), Words(0.7)),
        (stats.dirichlet([2, 3, 4]), stats.dirichlet([2, 2, 2])),
    ],
)
def test_an_unknown_truth_is_nan_with_one_warning(q, p):
    for call in (
        lambda: akl.kl(q, p),
        lambda: akl.exact_moments(q, p, "k3").bias,
        lambda: akl.samples_needed(q, p, "k1", relative_error=0.1),
        lambda: akl.simulate(q, p, samples=8, replicates=8, rng=0)[
            ["true_kl", "bias", "exact_bias", "exact_std", "rmse", "coverage"]
        ],
    ):
        with pytest.warns(UserWarning, match="unknown") as caught:
            assert np.isnan(call()).all(axis=None)
        assert len(caught) == 1


def test_the_best_coefficient_of_an_unknown_pair():
    with pytest.warns(UserWarning, match="unknown"):
        assert math.isnan(akl.best_coefficient(Shifted([0, 0]), Shifted([1, 0])))


def test_a_given_truth_is_used_unless_it_is_wrong():
    q, p = Shifted([0, 0]), akl.MultivariateNormal([1, 0], std=1)
    row = akl.simulate(q, p, samples=64, replicates=1000, true_kl=0.5, rng=0).iloc[0]
    assert row.true_kl == 0.5 and math.isnan(row.exact_std) and row.reliable
    assert row.rmse == approx(1 / 8, abs=4 / 8 / math.sqrt(2000))
    with pytest.warns(UserWarning, match="exactly 0.5"):
        assert akl.simulate(Shifted(0), Shifted(1), samples=2, true_kl=0.6).true_kl[0] == approx(
            0.5
        )
    with pytest.raises(ValueError, match="true_kl"):
        akl.simulate(q, p, samples=2, true_kl=-1)


def test_one_seed_gives_one_result_and_leaves_torch_as_it_was():
    torch = pytest.importorskip("torch")
    state = torch.get_rng_state()
    for q in (torch.distributions.StudentT(9.0), stats.t(9)):
        one, several = (
            akl.simulate(q, stats.t(12), samples=1_200_000, rng=0, workers=n) for n in (1, 3)
        )
        pd.testing.assert_frame_equal(one, several, check_exact=True)
        assert ((one.bias - one.exact_bias).abs() < 4 * one.exact_std / math.sqrt(1.2e6)).all()
    assert torch.equal(state, torch.get_rng_state())


def test_draws_that_round_onto_an_edge_stay_finite_and_are_reported():
    with pytest.warns(UserWarning, match="rounded onto an edge"):
        table = akl.simulate(stats.beta(0.05, 0.05), stats.uniform(), samples=1000, rng=0)
    assert np.isfinite(table["mean"]).all()


def test_plot_values_takes_any_pair():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ax = akl.plot_values(Shifted([0, 0]), Shifted([1, 0]), samples=500, rng=0, true_kl=0.5)
    assert ax.lines[-1].get_xdata()[0] == 0.5


class Stubborn(Shifted):
    def sample(self, shape, *, rng):
        self.mean = self.mean + 1
        return np.full(shape, self.mean * self.mean)


class Normal:
    pass


@pytest.mark.parametrize(
    ("q", "words"),
    [
        (Normal(), r"test_any_pair\.Normal.*approxkl\.Normal"),
        (akl.Normal, "the class itself"),
        ([0.5, 0.5], "q is a list"),
        (stats.t, "freeze it"),
        (stats.t(-1), "parameters"),
        (stats.norm([0, 1]), "batch"),
        (stats.poisson(1), "q is discrete but p is continuous"),
        (stats.multivariate_t([0, 0]), r"shape \(2,\)"),
        (Stubborn(0), "same rng"),
    ],
)
def test_what_is_no_pair_is_refused(q, words):
    with pytest.raises(ValueError, match=words):
        akl.kl(q, akl.Normal(0, 1))


def test_a_sampler_that_reaches_where_the_log_ratio_is_all_rounding():
    q, p = akl.Normal(0, 1), akl.Normal(0.5, 1)  # log r = x/2 − 1/8
    found = akl.exact_moments(q, p, "k3", sampler=stats.laplace(0, 0.5))
    assert found.mean == approx(math.exp(-1 / 8) / (1 - 1 / 16) - 7 / 8)
    found = akl.exact_moments(q, p, lambda a, b: np.expm1(b - a), sampler=stats.laplace(0, 0.5))
    assert found.variance == approx(math.exp(-1 / 4) * (4 / 3 - (16 / 15) ** 2))
    assert akl.exact_moments(q, stats.norm(0.5), "k1", sampler=stats.t(3)).variance == approx(3 / 4)
    assert akl.exact_moments(q, stats.laplace(), "k2", sampler=stats.t(3)).mean == INF


class Table:
    def __init__(self, *probs):
        self.probs = np.array(probs)

    def sample(self, shape, *, rng):
        return rng.choice(self.probs.size, shape, p=self.probs)

    def logprob(self, x):
        return np.log(self.probs)[x]


def test_a_users_table_is_summed():
    q, p = [0.5, 0.3, 0.2], [0.3, 0.3, 0.4]
    assert akl.kl(Table(*q), Table(*p)) == approx(special.rel_entr(q, p).sum(), rel=1e-12)


def test_a_far_mode_that_no_draw_reached_makes_the_truth_unknown():
    class Hidden(Shifted):
        def logprob(self, x):
            return np.logaddexp(
                stats.norm.logpdf(x) - 1e-7, stats.norm.logpdf(x, 1e3) + math.log(1e-7)
            )

    with pytest.warns(UserWarning, match="unknown"):
        assert math.isnan(akl.kl(Hidden(0), stats.norm()))


def test_a_double_exponential_tail():
    expected = 1 / (1 - 0.81) - 1 - math.log(1.8)
    assert akl.kl(stats.laplace(0, 0.9), stats.gumbel_r()) == approx(expected)
