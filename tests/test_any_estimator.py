"""Names, recipes and functions, in every function. Oracles: enumeration, mpmath and autograd."""

import math
from functools import partial
from itertools import product

import mpmath as mp
import numpy as np
import pytest
from pytest import approx
from scipy import stats

import approxkl as akl
from approxkl import Categorical, MarkovPolicy, MultivariateNormal, Normal

Q, P, STALE = (Categorical(v) for v in ([0.8, 0.15, 0.05], [0.3, 0.3, 0.4], [0.5, 0.3, 0.2]))
USES = list(product(["loss", "reward"], [None, "ratio", "detached"]))


def capped(logprob, ref_logprob, cap=10):
    return np.minimum(np.exp(ref_logprob - logprob), cap) - 1 - (ref_logprob - logprob)


def naive_k3(logprob, ref_logprob):
    return capped(logprob, ref_logprob, math.inf)


def drawn(shape, shift=1.0):
    x = np.random.default_rng(0).normal(size=shape)
    return stats.norm.logpdf(x), stats.norm.logpdf(x, shift)


@pytest.mark.parametrize(
    "k3",
    [
        "K3",
        akl.k3,
        naive_k3,
        "trl-grpo",
        "sb3/k3",
        akl.Recipe("mine"),
        {"name": "capped", "cap": 1e9},
    ],
)
def test_each_way_to_give_k3_reaches_each_function(k3):
    sides, mask = drawn((40, 8), 0.3), np.arange(8) < np.arange(40)[:, None] % 8 + 1
    options = {
        "mask": mask,
        "groups": np.arange(40) // 2,
        "sampler_logprob": sides[0] + sides[1] / 50,
    }
    found, expected = (akl.estimate(*sides, estimator=one, **options) for one in (k3, "k3"))
    assert found.interval == approx(expected.interval)
    assert akl.exact_moments(Q, P, k3).variance == approx(akl.exact_moments(Q, P, "k3").variance)
    assert akl.samples_needed(Normal(0, 1), Normal(1, 1), k3, relative_error=0.1) == 288
    gradient = Q.probs - P.probs  # of KL(p‖q); but TRL weights k3 by the ratio, for that of KL(q‖p)
    if k3 == "trl-grpo":
        gradient = Q.probs * (np.log(Q.probs / P.probs) - akl.kl(Q, P))
    assert akl.expected_gradient(Q, P, k3, placement="loss") == approx(gradient)
    table = akl.simulate(Q, P, samples=100, estimators={"ours": "k3", "it": k3}, rng=0)
    assert table["std"][1] == approx(table["std"][0])
    assert akl.check_estimator(k3).passed
    assert len(akl.plot_values(Q, P, estimators=[k3], samples=10, rng=0).lines)


@pytest.mark.parametrize("ours", [akl.k1, akl.k3])
def test_our_own_functions_keep_their_closed_forms(ours):
    q, p = MultivariateNormal([0, 0], std=1), MultivariateNormal([0, 0], std=[1, 1.2])
    assert akl.exact_moments(q, p, ours).mean == approx(math.log(1.2) + (1 / 1.2**2 - 1) / 2)


@pytest.mark.parametrize("shift", [0.5, 2, 6])
@pytest.mark.parametrize("cap", [1, 4])
def test_an_estimator_without_a_closed_form_is_not_given_k3s(shift, cap):
    def moment(order):
        return mp.quad(
            lambda d: mp.npdf(d, -(shift**2) / 2, shift) * (min(mp.exp(d), cap) - 1 - d) ** order,
            [-100, -20, -5, math.log(cap), 50],
        )

    expected = [float(moment(1)), float(moment(2) - moment(1) ** 2)]
    for q, p in [
        (Normal(0, 1), Normal(shift, 1)),
        (MultivariateNormal([0, 0], std=1), MultivariateNormal([0.6 * shift, 0.8 * shift], std=1)),
    ]:
        found = akl.exact_moments(q, p, {"name": "capped", "cap": cap})
        assert [found.mean, found.variance] == approx(expected, rel=1e-7)
    wider = MultivariateNormal([0, 0], std=[1, 1.2])
    assert math.isnan(akl.simulate(q, wider, samples=9, estimators="capped").exact_std[0])
    with pytest.raises(ValueError, match="no closed form"):
        akl.exact_moments(q, wider, "capped")


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.exp(b - a) / np.exp(b - a).mean() - 1 - (b - a),
        lambda a, b: (a - b) - (a - b).mean(axis=1, keepdims=True),
        lambda a, b: np.minimum(np.exp(b - a), np.sqrt(a.shape[-1])),
        lambda a, b: np.minimum(a - b, np.quantile(a - b, 0.99)),
        lambda a, b: a - b if np.abs(a - b).mean() > 0.1 else akl.k3(a, b),
        lambda a, b: np.roll(a - b, 1, axis=-1),
    ],
)
def test_an_unmarked_batch_statistic_is_refused(function):
    for call in (
        partial(akl.simulate, Q, P, samples=1000, estimators=function),
        partial(akl.exact_moments, Normal(0, 1), Normal(1, 1), function),
        partial(akl.estimate, *drawn(50), estimator=function),
        partial(akl.expected_gradient, Q, P, function),
    ):
        with pytest.raises(ValueError, match="per_batch"):
            call()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: akl.exact_moments(Q, P, "leave-one-out"), "per batch"),
        (lambda: akl.expected_gradient(Q, P, "auto"), "whole batch"),
        (lambda: akl.check_estimator("token-k3"), "sum over the tokens"),
        (lambda: akl.estimate(*drawn(9), estimator="rao-blackwell"), "kl_from_logits"),
        (lambda: akl.estimate(*drawn(9), estimator=akl.per_batch(akl.k1)), "no error bar"),
        (lambda: akl.exact_moments(Q, P, {"name": "capped", "cap": [2, 4]}), "one value"),
        (lambda: akl.exact_moments(Q, P, {"name": "capped", "cup": 2}), "choose from cap"),
        (lambda: akl.exact_moments(Q, P, {"name": "capped", "cap": 0}), "above 0"),
        (lambda: akl.exact_moments(Q, P, "verl/low"), "verl/low_var_kl"),
        (lambda: akl.expected_gradient(Q, P, lambda a, b: np.float32(a - b) ** 2), "float64"),
    ],
)
def test_one_that_cannot_serve_says_why(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_random_function_gets_no_exact_moments():
    rng = np.random.default_rng(0)
    table = akl.simulate(Q, P, samples=4, estimators=lambda a, b: a - b + rng.random(a.shape))
    assert math.isnan(table.exact_std[0])


def refitted(d, cluster):
    values = np.empty(d.size)
    for one in np.unique(cluster):
        others = d[cluster != one]
        coefficient = np.polyfit(np.expm1(others), others, 1)[0]
        values[cluster == one] = (coefficient * np.expm1(d) - d)[cluster == one]
    return values


@pytest.mark.parametrize("spike", [0, 25])
def test_leave_one_out_refits_without_each_draw_or_cluster(spike):
    logprob, ref_logprob = drawn((12, 5))
    ref_logprob[3, 2] += spike
    d, groups = (ref_logprob - logprob).ravel(), np.arange(12) % 4
    for cluster, result in [
        (np.arange(60), akl.estimate(0 * d, d, estimator="leave-one-out")),
        (np.arange(60) // 5, akl.estimate(logprob, ref_logprob, estimator="leave-one-out")),
        (
            groups.repeat(5),
            akl.estimate(logprob, ref_logprob, estimator="leave-one-out", groups=groups),
        ),
    ]:
        assert result.value == approx(refitted(d, cluster).mean(), rel=1e-9)


def test_leave_one_out_is_unbiased_by_enumeration_where_fitted_is_not():
    means = dict.fromkeys(["leave-one-out", "fitted"], 0.0)
    for batch, name in product(map(list, product(range(3), repeat=4)), means):
        value = akl.estimate(Q.logprobs[batch], P.logprobs[batch], estimator=name).value
        means[name] += Q.probs[batch].prod() * value
    assert means["leave-one-out"] == approx(akl.kl(Q, P), rel=1e-12)
    assert means["fitted"] != approx(akl.kl(Q, P), rel=0.1)
    row = akl.simulate(Q, P, samples=4, replicates=20_000, estimators="leave-one-out", rng=0).iloc[
        0
    ]
    assert row.exact_bias == 0 and abs(row.bias) < 4 * row.bias_se
    truncated = akl.simulate(Q.truncated(top_k=2), P, samples=4, estimators="leave-one-out")
    assert math.isnan(truncated.exact_bias[0])


def test_estimate_doubts_a_function_as_it_would_its_twin():
    sides = drawn(4000, 3)
    for function, name in ((naive_k3, "k3"), (lambda a, b: a - b, "k1")):
        mine, twin = (akl.estimate(*sides, estimator=one).warnings for one in (function, name))
        assert set(twin) <= set(mine)
        assert any("can't be trusted" in warning for warning in mine) == (name == "k3")
    assert "biased" in akl.estimate(*sides, estimator="capped").warnings[-1]


@pytest.mark.parametrize(("placement", "weight"), USES)
def test_a_functions_gradient_matches_autograd(placement, weight):
    torch = pytest.importorskip("torch")

    def in_torch(logprob, ref_logprob):
        return torch.exp(ref_logprob - logprob).clamp(max=4) - 1 - (ref_logprob - logprob)

    logits, each = torch.tensor(Q.logprobs, requires_grad=True), []
    for token in range(3):
        logprob = logits.log_softmax(0)[token]
        ratio = {
            None: 1,
            "ratio": (r := logprob.exp() / STALE.probs[token]),
            "detached": r.detach(),
        }
        term = ratio[weight] * in_torch(logprob, P.logprobs[token])
        loss = term if placement == "loss" else term.detach() * logprob
        each.append(torch.autograd.grad(loss, logits)[0].numpy())
    mean, options = STALE.probs @ each, {"placement": placement, "weight": weight, "sampler": STALE}
    for one in (in_torch, partial(capped, cap=4), {"name": "capped", "cap": 4}):
        assert akl.expected_gradient(Q, P, one, **options) == approx(mean, abs=1e-9)
        variance = akl.gradient_variance(Q, P, one, **options)
        assert variance == approx(STALE.probs @ (each - mean) ** 2, abs=1e-9)


def test_a_numerical_gradient_respects_what_is_detached():
    true = akl.expected_gradient(Q, P, "k1", placement="reward")
    for function in (akl.kl_penalty, lambda a, b: akl.recipe("verl/k3+")(a, b)):
        assert akl.expected_gradient(Q, P, function) == approx(true, abs=1e-9)


def test_a_jax_function_is_differentiated_by_jax():
    jax = pytest.importorskip("jax")
    found = akl.expected_gradient(
        Q, P, lambda a, b: jax.lax.stop_gradient(a - b) * jax.numpy.asarray(a)
    )
    assert found == approx(akl.expected_gradient(Q, P, "k1", placement="reward"), abs=1e-6)


@pytest.mark.parametrize("mask", [-1e3, -1e9, -3.4e38])
def test_gradients_and_functions_with_a_masked_logit(mask):
    q, p = Categorical(logits=[1, 0, mask]), Categorical([0.2, 0.3, 0.5])
    shared = np.append(q.probs[:2] * (q.logprobs - p.logprobs)[:2], 0)
    true = shared - q.probs * shared.sum()
    for k3 in ("k3", naive_k3, "trl-grpo/k3"):
        assert akl.expected_gradient(q, p, k3) == approx(q.probs - p.probs)
        assert akl.expected_gradient(q, p, k3, weight="ratio") == approx(true, abs=1e-9)
        assert akl.exact_moments(q, p, k3).mean == approx(shared.sum())
        assert (akl.gradient_variance(q, p, k3) == math.inf).all()
    assert akl.expected_gradient(q, p, "k2") == approx(true)
    assert akl.gradient_variance(q, p, "k3", weight="ratio") == approx(
        akl.gradient_variance(q, p, "k2")
    )
    policies = [MarkovPolicy(logits=[side.logprobs] * 3, max_length=1) for side in (q, p)]
    assert akl.expected_gradient(*policies, "k3")[0] == approx(q.probs - p.probs)


def test_simulate_gives_a_parameter_its_column():
    table = akl.simulate(
        Q, P, samples=9, estimators=["k3", {"name": "capped", "cap": [2, 4]}], rng=0
    )
    assert table.estimator.tolist() == ["k3", "capped", "capped"]
    assert table["capped.cap"].tolist()[1:] == [2, 4]
    assert table.exact_bias.tolist() == approx([0, -0.3, -0.2])  # −Σ max(p − cap × q, 0)
    legend = akl.plot_table(table).get_legend().get_texts()
    assert [text.get_text() for text in legend[:3]] == [
        "k3",
        "capped (cap = 2)",
        "capped (cap = 4)",
    ]


def test_a_function_that_takes_numpy_may_still_stop_a_gradient(autograd):
    def k2_gradient(logprob, ref_logprob):
        gap = logprob - ref_logprob
        if autograd.name == "jax":
            return autograd.module.lax.stop_gradient(gap) * logprob
        return (gap.detach() if hasattr(gap, "detach") else gap) * logprob

    assert akl.expected_gradient(Q, P, k2_gradient) == approx(akl.expected_gradient(Q, P, "k2"))


def test_numerical_gradients_at_a_kink_at_a_zero_of_p_and_in_float32():
    q, close = Categorical([0.5, 0.3, 0.2]), Categorical([0.5 + 1e-6, 0.3 - 2e-6, 0.2 + 1e-6])
    assert akl.expected_gradient(q, close, lambda a, b: np.abs(a - b)) == approx(
        [-0.3, 0.42, -0.12]
    )
    assert akl.expected_gradient(q, Categorical([0.6, 0.4, 0]), naive_k3) == approx(
        [-0.1, -0.1, 0.2]
    )
    torch, q = pytest.importorskip("torch"), Categorical(logits=[0, -100, 0])
    found = akl.expected_gradient(q, P, lambda a, b: torch.expm1((b - a).float()) - (b - a))
    assert found == approx(q.probs - P.probs, abs=1e-6)


def test_a_function_may_refuse_log_ratios_that_it_never_meets():
    def guarded(logprob, ref_logprob):
        assert np.abs(logprob - ref_logprob).max() < 5
        return logprob - ref_logprob

    assert akl.exact_moments(Q, P, guarded).bias == approx(0)


def test_a_function_may_expect_a_batch_axis():
    assert akl.exact_moments(Q, P, lambda a, b: a[:, :] - b).bias == approx(0)
