"""`auto`'s interval and the doubts. Oracles: exact KLs, enumeration, and the formulas by hand."""

import itertools
import json
import math

import ml_dtypes
import numpy as np
import pytest
from pytest import approx
from scipy import stats

import approxkl as akl
from approxkl import Categorical, MarkovPolicy, Normal
from approxkl.distributions.markov import Tokens
from approxkl.distributions.pairing import pair_of
from approxkl.simulation.coverage import population_of_pair
from approxkl.simulation.jobs import stream

REAL = akl.example_rollouts()
ZIPF = Categorical(logits=-1.3 * np.log(np.arange(1, 1001)))
EARLY = [MarkovPolicy([[stop, 1 - stop]] * 2, max_length=48) for stop in (0.1, 0.2)]


def perturbed(base, scale, seed=0):
    noise = np.random.default_rng(seed).normal(0, scale, base.logprobs.shape)
    return Categorical(logits=base.logprobs + noise)


def drawn(q, p, shape, sampler=None, rng=0):
    x = (sampler or q).sample(shape, rng=rng)
    return q.logprob(x), p.logprob(x)


def covers(share, batches):
    """Tell whether a share is within four exact errors below 95%."""
    return share >= 0.95 - 4 * math.sqrt(0.95 * 0.05 / batches)


@pytest.mark.parametrize(
    ("q", "p", "samples", "truth"),
    [
        (stats.bernoulli(0.9), stats.poisson(0.3), 5000, 1.058493),
        (stats.beta(1, 1.5), stats.gamma(1, scale=1 / 3.5), 1000, 0.219369),
        *((perturbed(ZIPF, 0.3).truncated(top_p=t), ZIPF, 1024, None) for t in (0.9, 0.98, 0.99)),
    ],
)
def test_it_holds_where_p_has_mass_outside_q_and_k3_does_not(q, p, samples, truth):
    table = akl.simulate(q, p, samples=samples, replicates=600, estimators=["auto", "k3"], rng=0)
    assert table.true_kl[0] == approx(truth or stats.entropy(q.probs, p.probs), abs=1e-6)
    assert covers(table.coverage[0], 600) and not covers(table.coverage[1], 600)
    assert table.unreliable[0] <= 0.01


def test_the_interval_is_the_formula_in_the_manual():
    logprob, ref = drawn(Normal(0, 1), Normal(0.4, 0.9), (40, 12))
    result, first = akl.estimate(logprob, ref, confidence=0.9), logprob - ref
    ratio, t, c = np.expm1(-first), stats.t.ppf(0.95, 39), math.log(10)

    def error(values):
        return stats.sem(values.mean(axis=1))

    best = -np.cov(first.ravel(), ratio.ravel())[0, 1] / ratio.var(ddof=1)
    blend, parts = first + best * ratio, (first.mean(axis=1) - first.mean()) / 40
    pull = c * (blend.mean() - (math.log(best) + 1 - best)) / 480
    skew = t * t / 2 * max((parts**3).sum(), 0) / (parts**2).sum()
    high = max(first.mean(), blend.mean()) + skew + math.hypot(skew, t * error(first))
    assert (result.coefficient, result.value) == approx((best, blend.mean()))
    assert result.interval == approx((blend.mean() - math.hypot(t * error(blend), pull), high))


@pytest.mark.parametrize("seed", range(20))
def test_the_interval_is_ordered_and_never_below_zero(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 9, 2)
    logprob = -rng.exponential(size=shape)
    ref = logprob + rng.standard_cauchy(shape) * 10.0 ** rng.integers(-8, 4)
    for aggregate in ("token-mean", "seq-mean-token-sum"):
        result = akl.estimate(logprob, ref, aggregate=aggregate)
        assert 0 <= result.interval[0] <= result.value <= result.interval[1]
        assert len(result.codes) == len(set(result.codes)) == len(result.warnings)


def test_one_spike_does_not_drag_the_lower_end_to_zero():
    logprob, ref = drawn(Normal(0, 1), Normal(0.1, 1), 4096)
    ref[0] = logprob[0] + 9
    assert 0.0025 < akl.estimate(logprob, ref).interval[0] < 0.005


@pytest.mark.parametrize("aggregate", ["token-mean", "seq-mean-token-sum"])
@pytest.mark.parametrize("is_stale", [False, True])
@pytest.mark.parametrize("sequences", [2, 8, 64])
def test_it_holds_on_sequences_and_with_weights(aggregate, is_stale, sequences):
    stop = 0.13 if is_stale else 0.1
    sampler = MarkovPolicy([[stop, 1 - stop]] * 2, max_length=48)
    truth = stats.entropy([0.1, 0.9], [0.2, 0.8])
    truth *= (1 - (1 - stop) ** 48) / stop if aggregate.endswith("sum") else 1
    batches = Tokens(pair_of(*EARLY, sampler)).draw(np.random.default_rng(0), (400, sequences))
    intervals = [
        akl.estimate(
            q, p, mask=mask, sampler_logprob=s if is_stale else None, aggregate=aggregate
        ).interval
        for q, p, s, mask in zip(*batches, strict=True)
    ]
    assert covers(np.mean([low <= truth <= high for low, high in intervals]), 400)


def test_a_fixed_length_only_scales_the_sum():
    arrays = {"logprob": REAL.logprob, "ref_logprob": REAL.ref_logprob, "mask": REAL.mask}
    summed = akl.estimate(**arrays, aggregate="seq-mean-token-sum")
    scaled = akl.estimate(**arrays, aggregate="seq-mean-token-sum-norm", length=100)
    assert np.multiply(scaled.interval, 100) == approx(summed.interval)


def test_the_interval_leads_and_a_loose_end_is_explained():
    text = str(akl.estimate(*drawn(Normal(0, 1), Normal(0.0014, 1), 1024)))
    first = text.splitlines()[0]
    assert first.index(" to ") < first.index("best estimate") and "±" not in first
    assert "kl_from_logits" in text and 'estimator="k3"' in text


@pytest.mark.parametrize("estimator", ["auto", "k1", "k2", "k3", "fitted"])
def test_a_mean_within_sequences_of_unequal_lengths_is_unreliable(estimator):
    logprob, ref, _, mask = Tokens(pair_of(*EARLY)).draw(np.random.default_rng(0), (20_000,))
    options = {"estimator": estimator, "aggregate": "seq-mean-token-mean"}
    result = akl.estimate(logprob, ref, mask=mask, **options)
    assert "unequal-lengths" in result.codes and not result.reliable
    assert "unequal-lengths" not in akl.estimate(logprob[:, :1], ref[:, :1], **options).codes
    if expected := {"k1": -0.090, "k3": 0.083}.get(estimator):
        assert result.value == approx(expected, abs=5e-4 + 4 * result.stderr)


def test_the_exact_aggregates_match_an_enumeration():
    rng = np.random.default_rng(0)
    q, p = (MarkovPolicy(rng.dirichlet(np.ones(3), 3), max_length=4) for _ in range(2))
    rows = {
        tuple(np.cumprod(np.array(row) > 0) * row) for row in itertools.product(range(3), repeat=4)
    }
    rows = np.array(sorted(rows))
    lengths = np.minimum((rows > 0).sum(axis=1) + 1, 4)
    chance, k1 = np.exp(q.logprob(rows)), q.logprob(rows) - p.logprob(rows)
    tokens = Tokens(pair_of(q, p))
    assert tokens.means(q.logprobs - p.logprobs) == approx(
        {
            "token-mean": chance @ k1 / (chance @ lengths),
            "seq-mean-token-mean": chance @ (k1 / lengths),
        }
    )
    assert (tokens.kl, tokens.length) == approx(
        (chance @ k1 / (chance @ lengths), chance @ lengths)
    )


@pytest.mark.parametrize("fault", [None, "truncated", "shifted", "constant"])
def test_weights_whose_mean_is_not_one_are_unreliable(fault):
    q = perturbed(ZIPF, 0.3)
    sampler = q.truncated(top_p=0.9) if fault == "truncated" else perturbed(q, 0.05, seed=1)
    x = sampler.sample((64, 50), rng=0)
    given = sampler.logprob(x)
    given = {"shifted": np.roll(given, 1, axis=1), "constant": 0 * given}.get(fault, given)
    result = akl.estimate(q.logprob(x), ZIPF.logprob(x), sampler_logprob=given)
    assert ("weight-mean" in result.codes, result.reliable) == (bool(fault), not fault)
    audit = akl.audit(akl.Rollouts(q.logprob(x), ZIPF.logprob(x), sampler_logprob=given))
    causes = {"truncated": "weight-mean", "shifted": "misaligned", "constant": "placeholder"}
    named = [one.code for one in audit.findings if one.code in causes.values()]
    assert named == ([causes[fault]] if fault else [])


def test_a_mean_weight_just_above_one_is_harmless():
    noise = np.random.default_rng(0).normal(0, 0.05, REAL.mask.shape)  # the mean weight is 1.002
    arrays = (
        np.tile(a, (10, 1)) for a in (REAL.logprob, REAL.ref_logprob, REAL.mask, noise - 1e-3)
    )
    logprob, ref, mask, noise = arrays
    assert akl.estimate(logprob, ref, mask=mask, sampler_logprob=logprob + noise).reliable


@pytest.mark.parametrize(("mean", "is_flagged"), [(0.9994, True), (0.9996, False)])
def test_a_mean_weight_that_is_clearly_below_one_matters_from_0_9995(mean, is_flagged):
    logprob, ref = drawn(Normal(0, 1), Normal(0.3, 1), 2000)
    weights = mean + 1e-3 * (-1) ** np.arange(2000)  # both means are over 17 errors below 1
    result = akl.estimate(logprob, ref, sampler_logprob=logprob - np.log(weights))
    assert ("weight-mean" in result.codes, result.reliable) == (is_flagged, not is_flagged)


def test_notes_leave_the_interval_reliable():
    few = akl.estimate(*drawn(Normal(0, 1), Normal(0.3, 1), (8, 20)))
    cut = drawn(perturbed(ZIPF, 0.1).truncated(top_p=0.9), ZIPF, 4096)
    results = (
        few,
        *(akl.estimate(*cut, estimator=name, on_policy=True) for name in ("auto", "k1", "k3")),
    )
    assert [(one.codes, one.reliable) for one in results] == [
        (("few-clusters",), True),
        (("ratio-mean",), True),
        (("ratio-mean",), True),
        (("ratio-mean",), False),  # k3 is biased by just that gap
    ]


def test_a_mean_of_r_above_one_is_unreliable():
    q, p = Normal(0, 1), Normal(0.5, 1)
    result = akl.estimate(*drawn(q, p, 4096, sampler=Normal(0.22, 1)))
    assert (result.codes, result.reliable) == (("ratio-mean",), False)


def test_masked_draws_are_no_empty_rows():
    logprob, ref = drawn(Normal(0, 1), Normal(0.3, 1), 500)
    result = akl.estimate(logprob, ref, mask=np.arange(500) % 2)
    assert (result.codes, result.clusters) == ((), 250)
    assert result.interval == approx(akl.estimate(logprob[1::2], ref[1::2]).interval)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_estimate_names_low_precision_whatever_type_now_holds_the_values(dtype):
    sides = drawn(perturbed(ZIPF, 0.0005), ZIPF, (64, 64))
    assert akl.estimate(*sides).codes == ()
    for holder in (dtype, np.float32):
        result = akl.estimate(*(side.astype(dtype).astype(holder) for side in sides))
        assert (result.codes, result.reliable) == (("low-precision",), False)
        assert np.dtype(dtype).name in result.warnings[0]


@pytest.mark.parametrize("estimator", ["auto", "k3"])
@pytest.mark.parametrize("scale", [0.03, 0.05, 0.08, 0.15])
@pytest.mark.parametrize("kind", ["vocabulary", "Gaussian"])
def test_rounded_log_probs_give_no_confident_miss(kind, scale, estimator):
    q, p = (ZIPF, perturbed(ZIPF, scale))
    if kind == "Gaussian":
        q, p = Normal(0, 1), Normal(scale / 1.5, 1)
    sides = (side.astype(ml_dtypes.bfloat16) for side in drawn(q, p, (60, 64, 512)))
    results = [akl.estimate(*batch, estimator=estimator) for batch in zip(*sides, strict=True)]
    truth = akl.kl(q, p)
    is_honest = [not r.reliable or r.interval[0] <= truth <= r.interval[1] for r in results]
    assert covers(np.mean(is_honest), 60)


def test_a_kl_from_bfloat16_alone_raises_no_doubt_about_tails():
    for rows in np.split(np.arange(256), 16):
        logprob = REAL.logprob[rows]
        rounded = logprob.astype(ml_dtypes.bfloat16).astype(np.float32)
        found = akl.audit(akl.Rollouts(rounded, logprob, REAL.mask[rows])).findings
        assert [one.code for one in found] == ["low-precision"]


def test_a_k1_without_a_variance_is_blind():
    assert population_of_pair(pair_of(stats.t(3), stats.norm())).is_blind(10**6)
    assert not population_of_pair(pair_of(stats.norm(), stats.t(3))).is_blind(64)


@pytest.mark.parametrize("share", [0.0005, 0.02, 1])
def test_rounding_on_a_first_step_raises_no_doubt(share):
    rng, logprob = np.random.default_rng(0), REAL.logprob.astype(np.float32)
    is_moved = rng.random(logprob.shape) < share
    ref = np.where(is_moved, np.nextafter(logprob, np.float32(-np.inf)), logprob)
    for name in ("auto", "k1", "k2", "k3"):
        assert akl.estimate(logprob, ref, mask=REAL.mask, estimator=name).codes == ()
    assert "No findings." in str(akl.audit(akl.Rollouts(logprob, ref, REAL.mask)))


def test_untruncated_log_probs_get_both_readings_once_and_no_advice_to_use_k1():
    q = perturbed(ZIPF, 0.15)
    sampler = q.truncated(top_p=0.7)
    audit = akl.audit(akl.Rollouts(*drawn(q, q.tempered(1.15), (256, 64), sampler)))
    text = " ".join(str(audit).split())
    assert text.count("two readings") == 1 and "k1 is right" in text and "both are biased" in text
    assert "use k1" not in text.lower() and "prefer k1" not in text.lower()
    gaps = [abs(audit.estimates[k].value - akl.kl(q, q.tempered(1.15))) for k in ("k1", "k3")]
    assert gaps[0] > gaps[1]


def test_no_doubt_is_followed_by_no_findings(cli):
    for step in (1, 2):
        logprob, ref = drawn(perturbed(ZIPF, 0.1), ZIPF, (8, 400), rng=step)
        np.savez(f"step_{step}.npz", logprob=logprob, ref_logprob=ref)
    for files in (["step_1.npz"], ["step_1.npz", "step_2.npz"]):
        printed = cli("audit", *files, "--out", "out")[1]
        with open("out/README.md", encoding="utf-8") as report:
            for text in (printed, report.read()):
                assert text.count("only 8 sequences") == 1 and "No findings" not in text
    best = json.loads(cli("audit", "step_1.npz", "--json")[1])["recommended"]
    assert (best["codes"], best["reliable"]) == (["few-clusters"], True)


@pytest.mark.parametrize(
    ("chance", "draws", "is_blind"), [(0.01, 64, True), (0.01, 256, True), (0.01, 300, False)]
)
def test_a_cell_is_blind_if_a_token_that_q_likes_is_expected_under_three_times(
    chance, draws, is_blind
):
    rare, likely = Categorical([1e-6, 1 - 1e-6]), Categorical([chance, 1 - chance])
    assert population_of_pair(pair_of(likely, rare)).is_blind(draws) == is_blind
    assert not population_of_pair(pair_of(rare, likely)).is_blind(draws)


def test_the_study_agrees_with_estimate_on_each_batch():
    markov = {"family": "markov", "size": 2, "max_length": 48}
    pair = {"q": markov | {"stop": 0.1}, "p": markov | {"stop": 0.2}}
    config = {"kind": "intervals", "pairs": pair, "clusters": 16, "replicates": 100, "seed": 0}
    table = akl.run_study(config).table.set_index(["aggregate", "estimator"])
    rng = stream(0, population_of_pair(pair_of(*EARLY)).key, 16, 0)  # the study's own draws
    batches = Tokens(pair_of(*EARLY)).draw(rng, (100, 16))
    for (aggregate, name), row in table.iterrows():
        options = {"estimator": name, "aggregate": aggregate, "groups": range(16)}
        low, high = np.transpose(
            [
                akl.estimate(q, p, mask=mask, **options).interval
                for q, p, _, mask in zip(*batches, strict=True)
            ]
        )
        assert row["width"] == approx(np.mean(high - low))
        assert row["coverage"] == np.mean((low <= row["true_kl"]) & (row["true_kl"] <= high))
    assert table["true_kl"].max() == approx(akl.kl(*EARLY))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"estimators": ["k1", "auto"]}, "needs k3"),
        ({"clusters": 1}, "clusters"),
        ({"pairs": {"q": Categorical([0.5, 0.5]), "p": Categorical([1, 0])}}, "known and finite"),
    ],
)
def test_a_study_that_cannot_measure_coverage_is_refused(keys, message):
    config = {"kind": "intervals", "pairs": {"q": Normal(0, 1), "p": Normal(1, 1)}}
    with pytest.raises(ValueError, match=message):
        akl.run_study(config | keys)


def test_the_exceptions_in_the_manual():
    rare = Categorical([1e-9, 1 - 1e-9]), Categorical([1e-7, 1 - 1e-7])
    assert akl.kl(*rare) < 1e-7 and akl.best_coefficient(*rare) == approx(0.047, abs=5e-4)
    far = Normal(0, 1), Normal(1.397, 0.7)
    assert (akl.kl(*far), akl.best_coefficient(*far)) == approx((2.155, 1), abs=5e-4)
    narrow = Normal(0, 1), Normal(0, 0.3)
    assert akl.kl(*narrow) == approx(3.85, abs=5e-3)
    assert akl.exact_moments(*narrow, "k3").std < akl.exact_moments(*narrow, "k1").std
