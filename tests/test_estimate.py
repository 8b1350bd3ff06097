"""`estimate`. Oracles: scipy.stats, a cluster-robust regression written out, and arviz-stats."""

import math
from functools import partial

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

import approxkl as akl
from approxkl import Categorical, Normal
from approxkl.inference.tails import pareto_k


def draws(q, p, shape, seed=0):
    x = q.sample(shape, rng=seed)
    return q.logprob(x), p.logprob(x)


def warned(result, text):
    return any(text in warning for warning in result.warnings)


def test_independent_draws_give_the_t_interval():
    logprob, ref = draws(Normal(0, 1), Normal(0.3, 1), 500)
    result = akl.estimate(logprob, ref, estimator="K1", confidence=0.9)
    assert result.interval == pytest.approx(
        stats.ttest_1samp(logprob - ref, 0).confidence_interval(0.9)
    )
    assert (result.unit, result.clusters, result.warnings) == ("draw", 500, ())


@pytest.mark.parametrize(
    ("aggregate", "length", "value", "stderr"),
    [
        ("token-mean", None, 0.28, 0.288),
        ("seq-mean-token-mean", None, 0.55, 0.45),
        ("seq-mean-token-sum", None, 1.4, 0.6),
        ("seq-mean-token-sum-norm", 10, 0.14, 0.06),
    ],
)
@pytest.mark.parametrize("padding", [0, 7])
def test_aggregations_ignore_padding(aggregate, length, value, stderr, padding):
    k1 = np.pad(
        [[1.0] * 2 + [math.nan] * 6, [0.1] * 8],
        ((0, padding), (padding, padding)),
        constant_values=math.nan,
    )
    result = akl.estimate(
        0 * k1, -k1, estimator="k1", mask=~np.isnan(k1), aggregate=aggregate, length=length
    )
    assert (result.value, result.stderr) == pytest.approx((value, stderr))
    assert warned(result, "only 2 sequences")
    assert warned(result, "7 fully masked") == bool(padding)


def test_errors_by_group_match_a_cluster_robust_regression():
    rng = np.random.default_rng(0)
    groups = rng.integers(6, size=40)
    k1, mask = rng.normal(size=(40, 9)) + groups[:, None], rng.random((40, 9)) < 0.7
    residual = (k1 - k1[mask].mean()) * mask
    expected = (
        math.sqrt(sum(residual[groups == g].sum() ** 2 for g in range(6)) * 6 / 5) / mask.sum()
    )
    result = akl.estimate(
        0 * k1, -k1, estimator="k1", mask=mask, groups=[f"prompt {g}" for g in groups]
    )
    assert result.stderr == pytest.approx(expected)
    assert result.interval[1] - result.value == pytest.approx(stats.t.ppf(0.975, 5) * expected)


@pytest.mark.parametrize(("estimator", "low"), [("auto", 0), ("k1", -math.inf)])
def test_one_cluster_has_an_infinite_error(estimator, low):
    result = akl.estimate([[-1, -2, -1]], [[-2, -1.5, -1]], estimator=estimator)
    assert (result.stderr, result.interval) == (math.inf, (low, math.inf))
    assert warned(result, "one sequence") and not result.reliable


def test_one_cluster_still_gets_a_good_value():
    q, p = Normal(0, 1), Normal(0.01, 1)
    error = akl.exact_moments(q, p, "k3").std / math.sqrt(2000)
    assert akl.estimate(*draws(q, p, (1, 2000))).value == pytest.approx(5e-5, abs=5 * error)


@pytest.mark.parametrize("estimator", ["k1", "k3", "auto"])
def test_weights_correct_stale_draws(estimator):
    q, p, sampler = [0.8, 0.15, 0.05], [0.4, 0.3, 0.3], [0.6, 0.25, 0.15]
    x = np.repeat([0, 1, 2], [600, 250, 150])  # exactly the sampler's shares
    result = akl.estimate(
        np.log(q)[x], np.log(p)[x], sampler_logprob=np.log(sampler)[x], estimator=estimator
    )
    assert result.value == pytest.approx(stats.entropy(q, p))
    assert warned(result, "corrects which token")


def test_a_fitted_error_also_counts_twice_the_largest_ratio():
    logprob, ref = draws(Normal(0, 1), Normal(1, 1), 200)
    k1, ratio = logprob - ref, np.expm1(ref - logprob)
    slope = -stats.linregress(ratio, k1).slope
    hidden = 2 * slope * (k1 + ratio)[ratio.argmax()] / 200
    result = akl.estimate(logprob, ref, estimator="fitted")
    assert result.stderr == pytest.approx(math.hypot(stats.sem(k1 + slope * ratio), hidden))


def test_auto_says_what_it_chose():
    results = [
        akl.estimate(*draws(Normal(0, 1), Normal(shift, 1), 100_000)) for shift in (0.05, 0.7, 3)
    ]
    assert [result.estimator for result in results] == ["k3", "fitted", "k1"]
    assert results[1].coefficient == pytest.approx(0.49 / math.expm1(0.49), abs=0.03)
    assert ["kl_from_logits" in result.reason for result in results] == [True, False, False]


def test_auto_uses_k1_under_truncation():
    p = Categorical(logits=-1.1 * np.log(np.arange(1, 1001)))
    q = p.truncated(top_p=0.9)
    result = akl.estimate(*draws(q, p, 1024))
    assert (result.estimator, result.value) == ("k1", pytest.approx(akl.kl(q, p)))
    assert warned(result, "mean of r")
    assert warned(akl.estimate(*draws(q, p, 1024), estimator="k3"), "mean of r")


@pytest.mark.parametrize(
    ("shift", "scale"),
    [(m, 1) for m in (0.1, 0.5, 0.75, 1, 1.5, 2, 3)]
    + [(0, s) for s in (0.5, 0.8, 0.95, 1.1, 1.25, 1.4, 1.6, 2)],
)
def test_auto_meets_its_targets(shift, scale):
    table = akl.simulate(
        Normal(0, 1),
        Normal(shift, scale),
        samples=1024,
        replicates=3000,
        estimators=["k1", "k3", "auto"],
        rng=0,
    )
    auto = table.iloc[2]
    assert auto.rmse <= 1.2 * table.exact_std.min() / 32
    assert auto.coverage >= 0.9 and auto.unreliable <= 0.01


def test_auto_in_a_simulation_is_estimate():
    results = []

    @akl.per_batch
    def one_by_one(logprob, ref_logprob):
        results.extend(
            batch := list(map(partial(akl.estimate, on_policy=True), logprob, ref_logprob))
        )
        return [result.value for result in batch]

    table = akl.simulate(
        Normal(0, 1),
        Normal(0, 2),
        samples=256,
        replicates=200,
        estimators=["auto", one_by_one],
        rng=0,
    )
    del results[200:]  # it is then tried on made-up draws, to see if it grows with r
    assert table.rmse[0] == pytest.approx(table.rmse[1])
    assert table.warned[0] == np.mean([bool(result.warnings) for result in results]) > 0
    assert table.width[0] == pytest.approx(np.mean([np.ptp(one.interval) for one in results]))


def test_warnings_on_request():
    assert warned(
        akl.estimate(*draws(Normal(0, 1), Normal(3, 1), 10_000), estimator="k3"), "can't be trusted"
    )
    assert warned(
        akl.estimate(*draws(Normal(0, 1), Normal(1, 1), 10_000), estimator="k2"), "biased"
    )
    same = akl.estimate([-1.0] * 50, [-1.0] * 50)
    assert (same.value, same.stderr, same.warnings) == (0, 0, ())


@pytest.mark.parametrize("estimator", ["auto", "k1", "k2", "k3", "fitted"])
def test_an_impossible_token_makes_it_infinite(estimator):
    result = akl.estimate([-1, -1, -2], [-1, -math.inf, -1], estimator=estimator)
    assert result.value == math.inf
    assert warned(result, "infinite")


def test_auto_survives_an_overflowing_ratio():
    result = akl.estimate([-1, -9999, -2], [-2, -1, -1])
    assert 0 <= result.interval[0] <= result.value <= result.interval[1] < math.inf
    assert "ratio-mean" in result.codes and not result.reliable


@pytest.mark.parametrize("size", [100, 1024, 20_000])
def test_pareto_k_matches_arviz(size):
    values = np.random.default_rng(0).pareto(1.5, size)
    assert pareto_k(values) == pytest.approx(
        array_stats.pareto_khat(values[None], r_eff=1, tail="right")
    )


def test_tensors_are_accepted(autograd):
    assert (
        akl.estimate(
            autograd.array([-1.0, -2.0]), autograd.array([-2.0, -4.0]), estimator="k1"
        ).value
        == 1.5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ref_logprob": [[-1, -1], [math.nan, -1]]}, "ref_logprob is NaN at row 1, position 0"),
        ({"logprob": [[-1, -math.inf], [-1, -1]]}, "cannot have been drawn.* row 0, position 1"),
        ({"ref_logprob": [-1, -1]}, r"\(2, 2\) but ref_logprob has shape \(2,\)"),
        ({"mask": np.zeros((2, 2))}, "mask is all 0"),
        ({"groups": [1]}, "one label for each"),
        ({"groups": [1, None]}, "no label at row 1"),
        ({"confidence": 95}, "confidence"),
        ({"aggregate": "seq-mean-token-sum-norm"}, "needs length"),
        ({"aggregate": "sum"}, "choose from"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        akl.estimate(**{"logprob": -np.ones((2, 2)), "ref_logprob": -np.ones((2, 2))} | options)


def test_a_value_that_is_raised_into_its_interval_says_so():
    real, words = akl.example_rollouts(), "raised to its lower end"
    swapped = akl.estimate(real.ref_logprob, real.logprob, mask=real.mask)
    assert swapped.value == swapped.interval[0] > 0 and words in swapped.reason
    assert words not in akl.estimate(real.logprob, real.ref_logprob, mask=real.mask).reason
