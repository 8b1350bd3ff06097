"""Closed forms. Oracles: tests/reference, mpmath quadrature and enumeration, and scipy.stats."""

import functools
import itertools
import math
import pickle

import mpmath as mp
import numpy as np
import pytest
from conftest import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import approxkl as akl
from approxkl import Categorical, MarkovPolicy, MultivariateNormal, Normal

INF = math.inf
FAMILIES = {"normal": Normal, "multivariate_normal": MultivariateNormal, "categorical": Categorical}
FORMULAS = {"k1": lambda d: -d, "k2": lambda d: d * d / 2, "k3": lambda d: mp.expm1(d) - d}


def build(spec):
    return FAMILIES[spec["family"]](**{key: spec[key] for key in spec if key != "family"})


def assert_moments(q, p, expectation, sampler=None):
    """Compare with `expectation(f)`, the mean of f(log r) in 50 digits."""
    with mp.workdps(50):
        for name, formula in FORMULAS.items():
            formula = functools.cache(formula)
            mean = expectation(formula)
            variance = expectation(lambda d, f=formula, mean=mean: (f(d) - mean) ** 2)
            found = akl.exact_moments(q, p, name, sampler=sampler)
            assert_allclose(found.mean, float(mean), rtol=1e-8, err_msg=name)
            assert_allclose(found.variance, float(variance), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", reference("moments"))
def test_reference_moments(case):
    q, p = build(case["q"]), build(case["p"])
    assert_allclose(akl.kl(q, p), case["kl"], rtol=1e-10)
    for name in FORMULAS:
        found = akl.exact_moments(q, p, name)
        expected = [float(case[name][key]) for key in ("mean", "variance", "prob_negative")]
        assert_allclose([found.mean, found.variance], expected[:2], rtol=1e-10)
        assert_allclose(found.prob_negative, expected[2], rtol=1e-6)
        assert found.bias == pytest.approx(expected[0] - case["kl"], abs=1e-12)


@pytest.mark.parametrize("sampler", [None, Normal(3.2, 1.8)])
@pytest.mark.parametrize(
    ("shift", "stretch"), [(3e-6, 0), (0, 2e-6), (2e-6, -2e-6), (1e-3, 1e-4), (1, -0.5)]
)
def test_close_normals_keep_their_digits(shift, stretch, sampler):
    q, p = Normal(3, 2), Normal(3 + shift, 2 + stretch)
    source = sampler or q

    @functools.cache  # every integral has the same nodes
    def at(z):
        x = source.mean + source.std * z
        return mp.npdf(z), mp.log(mp.npdf(x, p.mean, p.std) / mp.npdf(x, q.mean, q.std))

    def expectation(f):
        def integrand(z):
            density, log_ratio = at(z)
            return density * f(log_ratio)

        return mp.quad(integrand, [-25, -5, 0, 5, 25], maxdegree=5)

    assert_moments(q, p, expectation, sampler)


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("step", [1e-6, 0.1])
def test_close_multivariate_normals_keep_their_digits(step, stale):
    cov = np.array([[2, 0.6], [0.6, 1]])
    q = MultivariateNormal([1, 2], cov)
    p = MultivariateNormal([1 + step, 2], cov + step * np.array([[-1, 0.5], [0.5, 0.3]]))
    source = MultivariateNormal([1.1, 1.8], [[1.5, 0.2], [0.2, 1.1]]) if stale else q
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)

    def log_densities(side, points):
        mean, matrix = mp.matrix(side.mean), mp.matrix(side.cov.tolist())
        precision, level = matrix**-1, -mp.log(mp.det(matrix)) / 2
        return np.array([level - ((x - mean).T * precision * (x - mean))[0] / 2 for x in points])

    with mp.workdps(50):
        factor = mp.cholesky(mp.matrix(source.cov.tolist()))
        points = [
            mp.matrix(source.mean) + factor * mp.matrix(z)
            for z in itertools.product(nodes, repeat=2)
        ]
        log_ratios = log_densities(p, points) - log_densities(q, points)
    chances = np.outer(weights, weights).ravel() / (2 * math.pi)
    assert_moments(q, p, lambda f: mp.fdot(chances, map(f, log_ratios)), source if stale else None)


@pytest.mark.parametrize("dimension", [2, 3, 50, 1000])
@pytest.mark.parametrize("std", [0.3, 1 - 1e-6, 1.1, 1.5])
@pytest.mark.parametrize("shift", [0, 1e-7, 1.5])
def test_chance_of_a_negative_k1_is_a_noncentral_chi_square(dimension, std, shift):
    if shift > 1 and abs(std - 1) < 1e-3:
        expected = stats.norm.cdf(-shift / 2)  # scipy cannot take so large a noncentrality
    else:
        centre = shift / (1 - std**2)
        bound = centre**2 + (shift**2 + 2 * dimension * std**2 * math.log(std)) / (std**2 - 1)
        law = stats.ncx2(dimension, centre**2) if shift else stats.chi2(dimension)
        expected = law.sf(bound) if std > 1 else law.cdf(bound)
    eye = np.eye(dimension)
    q, p = MultivariateNormal(0 * eye[0], eye), MultivariateNormal(shift * eye[0], std**2 * eye)
    assert_allclose(akl.exact_moments(q, p, "k1").prob_negative, expected, rtol=1e-4, atol=1e-200)


def test_chance_of_a_negative_k1_when_the_form_is_indefinite():
    q, p = MultivariateNormal([0, 0], np.eye(2)), MultivariateNormal([0, 0], np.diag([4, 0.25]))
    # 3/8 x² > 3/2 y² is a pair of wedges.
    assert akl.exact_moments(q, p, "k1").prob_negative == pytest.approx(
        2 * math.atan(0.5) / math.pi, rel=1e-7
    )


@pytest.mark.parametrize("form", ["probs", "logits"])
@pytest.mark.parametrize("step", [1e-6, 1e-10, 0.05])
@pytest.mark.parametrize("probs", [[0.5, 0.5], [0.1, 0.9], [0.2, 0.3, 0.5 - 1e-9, 1e-9]])
def test_close_categoricals_keep_their_digits(probs, step, form):
    given = [np.array(probs), np.array(probs) + step * np.array([1, -1, 0, 0])[: len(probs)]]
    if form == "logits":
        given = [np.log(given[0]) + 30, np.log(given[1]) + 31]
    with mp.workdps(50):
        weights = [[mp.exp(x) if form == "logits" else mp.mpf(x) for x in side] for side in given]
        q, p = ([x / sum(side) for x in side] for side in weights)
    pair = [Categorical(**{form: side}) for side in given]
    if probs == [0.5, 0.5] and step < 1e-9:  # a variance of 1e-59 is far below what is promised
        assert akl.kl(*pair) == pytest.approx(2 * step**2, rel=1e-4, abs=0)
    else:
        assert_moments(
            *pair, lambda f: sum(a * f(mp.log(b / a)) for a, b in zip(q, p, strict=True))
        )


def test_shifted_logits_are_ties():
    logits = np.random.default_rng(0).normal(0, 5, 250_000)
    for p in (Categorical(logits=logits + 1234.567), Categorical(Categorical(logits=logits).probs)):
        moments = akl.exact_moments(Categorical(logits=logits), p, "k1")
        assert (moments.mean, moments.prob_negative) == (0, 0)


def test_support_and_overflow():
    half = Categorical([0.5, 0.5])
    assert (
        akl.kl(half, Categorical([1, 0]))
        == akl.kl(Categorical(logits=[0, -2000]), Categorical([1, 0]))
        == INF
    )
    assert akl.kl(Categorical([0, 1]), Categorical([1, 0])) == INF
    assert akl.exact_moments(half, Categorical([1, 0]), "k3").variance == INF
    assert akl.kl(Categorical([1, 0]), Categorical(logits=[-900, 0])) == 900
    rare = akl.exact_moments(Categorical(logits=[0, -2000]), half, "k3")
    assert (rare.mean, rare.variance) == (pytest.approx(math.log(2)), INF)
    assert akl.kl(Normal(0, 1e-200), Normal(1e-200, 1e-200)) == pytest.approx(0.5)
    assert akl.exact_moments(Normal(0, 1), Normal(50, 1), "k3").variance == INF


def test_stale_and_forced_draws():
    q, p, sampler = (
        Categorical([0.8, 0.15, 0.05]),
        Categorical([0.4, 0.3, 0.3]),
        Categorical([0.6, 0.25, 0.15]),
    )
    means = [akl.exact_moments(q, p, name, sampler=sampler).mean for name in ("k3", "k1")]
    assert [*means, akl.kl(q, p)] == pytest.approx([0.674, -0.026, 0.361], abs=5e-4)
    q, p = Categorical([0.3, 0.3, 0.4]), Categorical([0.45, 0.45, 0.1])
    assert akl.exact_moments(q, p, "k1", sampler=Categorical([0.5, 0.5, 0])).mean == pytest.approx(
        -0.405, abs=5e-4
    )


def test_a_function_sees_the_log_densities_of_a_stale_gaussians_draws():
    cov, spread, centre = np.array([[2, 0.6], [0.6, 1]]), np.diag([1.5, 0.5]), [2, -1]
    q, p = MultivariateNormal([0, 1], cov), MultivariateNormal([1, 1], std=1.5)
    functions = {"of q": lambda a, b: a, "of p": lambda a, b: b, "of both": lambda a, b: a * b}
    sampler = MultivariateNormal(centre, spread)
    table = akl.simulate(q, p, sampler=sampler, samples=20_000, estimators=functions, rng=0)
    # Gauss and Hermite's rule is exact for these polynomials, and for their squares.
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    x = centre + np.array(list(itertools.product(nodes, repeat=2))) @ np.sqrt(spread)
    chances = np.outer(weights, weights).ravel() / (2 * math.pi)
    logprobs = [stats.multivariate_normal(side.mean, side.cov).logpdf(x) for side in (q, p)]
    for name, found in zip(table["estimator"], table["mean"], strict=True):
        values = functions[name](*logprobs)
        error = math.sqrt(chances @ (values - chances @ values) ** 2 / 20_000)
        assert found == pytest.approx(chances @ values, abs=4 * error), name


def test_k3_has_a_variance_just_below_twice_that_of_q():
    variances = [
        akl.exact_moments(Normal(0, 1), Normal(0, std), "k3").variance for std in (1.414, 2**0.5)
    ]
    assert variances[0] < variances[1] == INF


@given(st.lists(st.tuples(st.floats(-800, 800), st.floats(-800, 800)), min_size=1, max_size=6))
def test_kl_is_never_negative_and_matches_mpmath(logits):
    with mp.workdps(60):
        q, p = (
            [x - mp.log(mp.fsum(map(mp.exp, side))) for x in side]
            for side in zip(*logits, strict=True)
        )
        expected = float(sum(mp.exp(a) * (a - b) for a, b in zip(q, p, strict=True)))
    found = akl.kl(*(Categorical(logits=side) for side in zip(*logits, strict=True)))
    assert found >= 0
    assert found == pytest.approx(expected, rel=1e-8, abs=1e-15)


def wrapped_k3(logprob, ref_logprob):
    return akl.k3(logprob, ref_logprob)


@pytest.mark.parametrize(
    "p", [Normal(1e-4, 1), Normal(3, 1), Normal(8, 1), Normal(0.5, 1.3), Normal(0, 0.01)]
)
def test_quadrature_matches_the_closed_form(p):
    found, expected = (akl.exact_moments(Normal(0, 1), p, k3) for k3 in (wrapped_k3, "k3"))
    assert_allclose([found.mean, found.variance], [expected.mean, expected.variance], rtol=1e-7)


@pytest.mark.parametrize("std", [2, 1.42, 2**0.5, 10])
def test_quadrature_reports_a_divergent_integral(std):
    with pytest.warns(UserWarning, match="variance does not converge"):
        assert akl.exact_moments(Normal(0, 1), Normal(0, std), wrapped_k3).variance == INF


@pytest.mark.parametrize("p", [Normal(0, 4e4), Normal(0, 1e9), Normal(40, 1), Normal(100, 1)])
def test_a_finite_mean_of_values_beyond_the_reach_of_floats(p):
    with pytest.warns(UserWarning, match="variance"):
        found = akl.exact_moments(Normal(0, 1), p, wrapped_k3)
    assert found.mean == pytest.approx(akl.kl(Normal(0, 1), p)) and found.variance == INF


def test_quadrature_reports_an_infinite_mean():
    with pytest.warns(UserWarning, match="mean does not converge"):
        found = akl.exact_moments(Normal(0, 1), Normal(0, 2), lambda a, b: np.exp(2 * (b - a)))
    assert found.mean == INF


def test_a_function_on_a_categorical_pair():
    q, p = Categorical([0.99, 0.01]), Categorical([0.5, 0.5])
    assert akl.exact_moments(q, p, lambda a, b: np.minimum(akl.k3(a, b), 10)).mean == pytest.approx(
        0.286, abs=5e-4
    )


def test_best_coefficient():
    assert akl.best_coefficient(Normal(0, 1), Normal(1, 1)) == pytest.approx(1 / math.expm1(1))
    q, p = Categorical([0.8, 0.15, 0.05]), Categorical([0.4, 0.3, 0.3])
    search = optimize.minimize_scalar(
        lambda c: (
            akl.exact_moments(q, p, lambda a, b: akl.control_variate(a, b, coefficient=c)).variance
        )
    )
    assert akl.best_coefficient(q, p) == pytest.approx(search.x)
    assert (
        akl.best_coefficient(Normal(0, 1), Normal(0, 2))
        == akl.best_coefficient(q.truncated(top_k=2), p)
        == 0
    )


def test_samples_needed():
    q, p = Normal(0, 1), Normal(1, 1)
    assert akl.samples_needed(q, p, "k1", relative_error=0.1) == 400  # std/KL is 2
    assert akl.samples_needed(q, p, "k1", relative_error=0.1, confidence=0.95) == 1537
    assert akl.samples_needed(q, p, "k2", relative_error=0.1) == INF  # bias/KL is 0.25
    assert akl.samples_needed(q, p, "k2", relative_error=0.5) == 16


def test_entropy_and_densities_match_scipy():
    cov = [[2, 0.6], [0.6, 1]]
    for ours, theirs in [
        (Normal(1, 3), stats.norm(1, 3)),
        (MultivariateNormal([1, 2], cov), stats.multivariate_normal([1, 2], cov)),
    ]:
        x = ours.sample((4, 5), rng=0)
        assert_allclose(ours.logprob(x), theirs.logpdf(x))
        assert akl.entropy(ours) == pytest.approx(theirs.entropy())
    q = Categorical([0.5, 0.25, 0.25, 0])
    assert (
        akl.entropy(q, base=2),
        akl.cross_entropy(q, Categorical([0.25] * 4), base=2),
    ) == pytest.approx((1.5, 2))


def test_samples_follow_their_distribution():
    n, cov = 100_000, np.array([[2, 0.6], [0.6, 1]])
    x = MultivariateNormal([1, 2], cov).sample(n, rng=0)
    assert (np.abs(np.cov(x.T) - cov) < 5 * np.sqrt((cov**2 + np.outer([2, 1], [2, 1])) / n)).all()
    probs = np.array([0, 0.7, 0, 0.3, 0])
    shares = np.bincount(Categorical(probs).sample(n, rng=0), minlength=5) / n
    assert (np.abs(shares - probs) <= 5 * np.sqrt(probs * (1 - probs) / n)).all()


def test_tempering_and_truncation():
    q = Categorical([0.1, 0.7, 0.2])
    assert_allclose(q.tempered(0.5).probs, np.array([1, 49, 4]) / 54)
    assert_allclose(q.truncated(top_p=0.9).probs, [0, 7 / 9, 2 / 9])
    assert_allclose(q.truncated(top_k=2, top_p=0.75).probs, [0, 1, 0])
    assert_allclose(q.truncated(top_k=9, top_p=1).probs, q.probs)


def test_distributions_are_immutable_values():
    probs = np.array([0.50004, 0.5])
    q = Categorical(probs)
    probs[0] = 9
    assert q.probs.sum() == pytest.approx(1, abs=1e-15)
    assert pickle.loads(pickle.dumps(q)) == q != Categorical([0.5, 0.5])
    with pytest.raises(AttributeError):
        Normal(0, 1).std = 2
    with pytest.raises(ValueError, match="read-only"):
        q.probs[0] = 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Normal(0, -1), "std must be"),
        (lambda: Normal(math.nan, 1), "mean must be"),
        (lambda: Categorical([0.5, 0.6]), "sum to 1.1"),
        (lambda: Categorical([1.5, -0.5]), "0 or more"),
        (lambda: Categorical(logits=[-INF]), "at least one"),
        (lambda: Categorical(), "either"),
        (lambda: Categorical([1]).logprob(-1), "from 0 to 0"),
        (lambda: MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: MultivariateNormal([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: MultivariateNormal([0], np.eye(2)), "match mean"),
        (lambda: MarkovPolicy([[1, 0], [0.5, 0.6]], max_length=2), "row 1"),
        (lambda: akl.kl(Normal(0, 1), Categorical([1])), "one kind"),
        (lambda: akl.kl(Categorical([1]), Categorical([1, 0])), "sizes"),
        (lambda: akl.exact_moments(Normal(0, 1), Normal(0, 1), "k4"), "choose from k1"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_quadrature_locates_a_jump():
    """The chance that float16 overflows under a mean shift, as the clipping study needs it."""
    limit = math.log(65504)
    for shift in (1, 4, 14):
        found = akl.exact_moments(Normal(0, 1), Normal(shift, 1), lambda a, b: a - b + limit)
        expected = stats.norm.sf(limit / shift + shift / 2)
        assert found.prob_negative == pytest.approx(expected, rel=1e-7, abs=0)
