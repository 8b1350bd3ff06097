"""With no option given, an interval holds or is not marked reliable. Oracles: exact KLs."""

import json
import math
import runpy

import numpy as np
import pytest
from conftest import ROOT
from pytest import approx
from scipy import stats

import approxkl as akl

CASES = runpy.run_path(str(ROOT / "benchmarks/defaults.py"))
REAL = akl.example_rollouts()
Q, P, MASK = REAL.logprob, REAL.ref_logprob, REAL.mask
ZIPF = akl.Categorical(logits=-1.3 * np.log(np.arange(1, 1001)))


def metered(logprob, ref_logprob, mask=None, **options):
    meter = akl.Meter()
    for rows in np.array_split(np.arange(len(logprob)), 7):  # which splits groups
        meter.update(logprob[rows], ref_logprob[rows], None if mask is None else mask[rows])
    return meter.result(**options)


def audited(logprob, ref_logprob, mask=None, **options):
    return akl.audit(akl.Rollouts(logprob, ref_logprob, mask), **options).recommended


DOORS = pytest.mark.parametrize("door", [akl.estimate, metered, audited])


@pytest.mark.parametrize("source", ["real", "near"])
@pytest.mark.parametrize(
    ("prompts", "size"), [(8, 2), (8, 16), (13, 3), (32, 8), (128, 4), (32, None)]
)
def test_rows_in_runs_of_one_prompt_are_covered(source, prompts, size):
    assert CASES["coverage"](CASES[source], prompts, size, 400, np.random.default_rng(0)) >= 0.9


def test_taking_such_rows_for_independent_is_not_covered():
    rng = np.random.default_rng(0)
    draws = [CASES["real"](rng, 32, 8) for _ in range(200)]
    held = [CASES["holds"](akl.estimate(**one, groups=range(256)), kl) for one, kl in draws]
    assert np.mean(held) < 0.8


@pytest.mark.parametrize("source", ["real", "near"])
@pytest.mark.parametrize("rows", [16, 128])
def test_independent_rows_are_hardly_wider(source, rows):
    assert CASES["widening"](CASES[source], rows, 200, np.random.default_rng(0)) <= 1.15


@DOORS
def test_the_result_says_what_it_took_for_independent(door):
    found, told = door(Q, P, mask=MASK), akl.estimate(Q, P, mask=MASK, groups=REAL.groups)
    assert (found.unit, found.clusters, found.interval) == ("group", 32, approx(told.interval))
    assert "runs of 8" in str(found) and "No groups" not in str(told)
    tiled = np.arange(256).reshape(32, 8).T.ravel()  # no two neighbours share a prompt
    apart = door(Q[tiled], P[tiled], mask=MASK[tiled])
    assert apart.unit == "sequence" and "these prompts only" in str(apart)


def test_a_masked_completion_keeps_its_place_in_a_run():
    mask = MASK & (np.random.default_rng(0).random((256, 1)) > 0.2)
    told = akl.estimate(Q, P, mask=mask, groups=REAL.groups)
    assert akl.estimate(Q, P, mask=mask).interval == approx(told.interval)


def test_sums_over_sequences_that_come_as_draws_are_grouped_too():
    sums = [(side * MASK).sum(axis=1) for side in (Q, P)]
    found = akl.estimate(*sums)
    assert found.unit == "group" and 32 % found.clusters == 0  # whole prompts, or pairs of them


def test_the_audit_finds_runs_in_the_exact_kl_where_noise_hides_them():
    rng = np.random.default_rng(0)
    shifts = rng.uniform(0.29, 0.31, 32).repeat(8)[:, None] + np.zeros((256, 4))
    x = rng.normal(size=shifts.shape)
    found = akl.audit(akl.Rollouts(-(x**2) / 2, -((x - shifts) ** 2) / 2, exact_kl=shifts**2 / 2))
    assert found.exact[1] == approx(stats.sem(shifts[::8, 0] ** 2 / 2))


def test_the_audit_of_one_prompt_is_by_sequence_and_says_so():
    found = akl.audit(akl.Rollouts(Q[:8], P[:8], MASK[:8], groups=["a"] * 8))
    assert found.recommended.clusters == 8 and "that prompt only" in found.notes[0]


@DOORS
def test_top_p_draws_that_were_scored_without_it_are_not_reliable(door):
    q = ZIPF.tempered(0.9)
    x = q.truncated(top_p=0.95).sample((256, 48), rng=0)
    result = door(q.logprob(x), ZIPF.logprob(x))
    assert akl.kl(q, ZIPF) < result.interval[0]
    assert "ratio-mean" in result.codes and not result.reliable


@DOORS
def test_on_policy_says_that_a_low_mean_of_r_is_missing_mass(door):
    q = ZIPF.tempered(0.9).truncated(top_p=0.95)
    x = q.sample((256, 48), rng=0)
    sides = q.logprob(x), ZIPF.logprob(x)
    doubted, told = door(*sides), door(*sides, on_policy=True)
    assert (doubted.reliable, told.reliable, doubted.interval) == (False, True, told.interval)
    assert "on_policy=True" in str(doubted) and "two readings" not in str(told)


def test_the_command_takes_on_policy_from_a_flag_or_from_the_file(cli):
    q = ZIPF.truncated(top_p=0.9)
    x = q.sample((64, 48), rng=0)
    np.savez("a.npz", logprob=q.logprob(x), ref_logprob=ZIPF.logprob(x))
    np.savez("b.npz", **np.load("a.npz"), on_policy=True)
    commands = ["a.npz"], ["a.npz", "--on-policy"], ["b.npz"]
    reports = [json.loads(cli("audit", *one, "--json")[1]) for one in commands]
    assert [one["recommended"]["reliable"] for one in reports] == [False, True, True]
    assert [len(one["findings"]) for one in reports] == [1, 0, 0]


@DOORS
@pytest.mark.parametrize("value", [-100, -9999, -65504, -1e10, np.finfo(np.float32).min])
@pytest.mark.parametrize("sides", [[0], [1], [0, 1]])
def test_a_sentinel_is_never_reliable_unless_it_is_masked(door, value, sides):
    arrays, mask = np.array([Q, P]), MASK.copy()
    arrays[sides, 5, 2] = value
    result = door(*arrays, mask=mask, on_policy=True)
    assert "sentinel" in result.codes and not result.reliable
    mask[5, 2] = False
    assert door(*arrays, mask=mask).codes == ()


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "fitted"])
def test_a_sentinel_is_named_for_any_estimator_and_in_a_sampler(estimator):
    spoiled = np.where(np.arange(Q.size).reshape(Q.shape) == 2, -9999, Q)
    for ref, sampler in ((spoiled, None), (P, spoiled)):
        result = akl.estimate(Q, ref, mask=MASK, sampler_logprob=sampler, estimator=estimator)
        assert "sentinel" in result.codes and not result.reliable


def test_a_meter_sees_a_sentinel_in_any_library(library):
    meter, ref = akl.Meter(), P.copy()
    ref[5, 2] = -9999
    meter.update(*map(library.array, (Q, ref, MASK)))
    assert meter.result().codes == ("sentinel",)


def test_the_audits_largest_log_ratio_is_the_largest_in_size():
    ref = P.copy()
    ref[5, 2] = -9999
    assert akl.audit(akl.Rollouts(Q, ref, MASK)).largest_log_ratio == approx(-9999 - Q[5, 2])


@pytest.mark.parametrize("shape", [(64,), (256,), (1024,), (8192,), (8, 32)])
def test_a_k1_without_a_variance_seldom_misses_while_reliable(shape):
    pair, rng = (stats.t(3), stats.norm()), np.random.default_rng(0)
    assert CASES["heavy_tail"](*pair, shape, 600, rng)[2] < 0.07


@DOORS
def test_a_tail_that_runs_far_is_not_reliable(door):
    x = stats.t(3).ppf((np.random.default_rng(0).permutation(8192) + 0.6) / 8192)
    result = door(stats.t(3).logpdf(x), stats.norm.logpdf(x), on_policy=True)
    assert (result.codes, result.reliable) == (("heavy-tail",), False)


def test_a_heavy_tails_upper_end_is_the_formula_in_the_manual():
    k1 = 0.1 * (np.arange(1, 101) / 101) ** -1.0 - 0.1  # quantiles, once 0.1 is added, of Pareto's
    logs = np.log(k1[:16] + 0.1)
    shape = max((logs[:j] - logs[j]).sum() / stats.gamma(j).isf(0.05) for j in range(1, 16))
    high = k1.mean() + math.log(20) * k1[0] / (1 - min(shape, 7 / 8)) / 100
    assert akl.estimate(0 * k1, -k1, groups=range(100)).interval[1] == approx(high)


@pytest.mark.parametrize("mask", [np.where(MASK, 5, -100), np.where(MASK, 0, -np.inf)])
def test_a_meter_refuses_a_mask_of_labels_or_gives_nan_from_a_device(library, mask):
    meter, arrays = akl.Meter(), [library.array(one) for one in (Q, P, mask)]
    if "cpu" in str(arrays[0].device).lower():
        with pytest.raises(ValueError, match="0 or 1"):
            meter.update(*arrays)
    else:
        meter.update(*arrays)
    assert math.isnan(meter.result().value)


def test_a_meter_sends_no_float64_to_a_device():
    torch, types = pytest.importorskip("torch"), set()

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            made = function(*arguments, **options or {})
            types.add(made.dtype if getattr(made, "is_meta", False) else None)
            return made

    with Watching():
        akl.Meter().update(torch.empty(Q.shape, device="meta"), P.astype(float), 1.0 * MASK)
    assert torch.float32 in types and torch.float64 not in types


@pytest.mark.parametrize("estimator", ["fitted", "leave-one-out"])
def test_values_that_differ_only_by_rounding_show_no_spread(estimator):
    """A λ fitted on two outcomes makes their values equal, whatever a third would have added."""
    rng, x = np.random.default_rng(0), np.arange(32) % 2
    for _ in range(100):
        q, p = (np.log(rng.dirichlet([1, 1, 0.1])) for _ in "qp")
        found = akl.estimate(q[x], p[x], estimator=estimator, groups=range(32), on_policy=True)
        assert "heavy-tail" in found.codes and not found.reliable


@pytest.mark.parametrize("estimator", ["fitted", "leave-one-out"])
def test_no_coefficient_is_fitted_to_rounding(estimator):
    """If q is p cut short, every log-ratio is minus the KL, up to its last bit."""
    rng = np.random.default_rng(0)
    for _ in range(20):
        kept = rng.dirichlet(np.ones(50))[:30]
        x = rng.choice(30, 200, p=kept / kept.sum())
        found = akl.estimate(np.log(kept / kept.sum())[x], np.log(kept)[x], estimator=estimator)
        assert found.value == approx(-np.log(kept.sum()))
