"""Penalties, recipes and gradients. Oracles: tests/reference, autograd and finite differences."""

import inspect
import itertools
import math
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from compiling import compiled_together
from conftest import Library, reference
from numpy.testing import assert_allclose, assert_array_equal
from test_markov import random_policies

import approxkl as akl
from approxkl import Categorical, MarkovPolicy
from approxkl._arrays import detach
from approxkl.catalog.recipes import RECIPES
from approxkl.training.explanation import clamp_range, explain

FRAMEWORKS = reference("frameworks")
Q, P, STALE = np.array([[0.8, 0.15, 0.05], [0.4, 0.3, 0.3], [0.6, 0.25, 0.15]])
TRUE_GRADIENT = [0.26575158932591, -0.15811573116938, -0.10763585815653]


@pytest.mark.parametrize("case", reference("gradients"))
def test_reference_gradients(case):
    found = akl.expected_gradient(
        Categorical(case["q"]),
        Categorical(case["p"]),
        case["estimator"],
        placement=case["placement"],
        weight=case["weight"],
        sampler=case["sampler"] and Categorical(case["sampler"]),
    )
    assert_allclose(found, case["gradient"], atol=1e-12)


@pytest.mark.parametrize(
    ("name", "placement", "weight"),
    list(itertools.product(["k1", "k2", "k3"], ["loss", "reward"], [None, "ratio", "detached"])),
)
def test_gradient_and_variance_match_autograd(name, placement, weight):
    torch = pytest.importorskip("torch")
    q, p, sampler = (
        Categorical(logits=row) for row in np.random.default_rng(0).normal(size=(3, 5))
    )

    def each_outcome(logits):
        logprob = logits.log_softmax(0)
        d = torch.tensor(p.logprobs) - logprob
        ratio = logprob.exp() / torch.tensor(sampler.probs)
        term = {"k1": -d, "k2": d**2 / 2, "k3": d.exp() - 1 - d}[name]
        term = term * {None: 1, "ratio": ratio, "detached": ratio.detach()}[weight]
        return term if placement == "loss" else term.detach() * logprob

    gradients = torch.autograd.functional.jacobian(each_outcome, torch.tensor(q.logprobs)).numpy()
    options, mean = (
        {"placement": placement, "weight": weight, "sampler": sampler},
        sampler.probs @ gradients,
    )
    assert_allclose(akl.expected_gradient(q, p, name, **options), mean, atol=1e-12)
    assert_allclose(
        akl.gradient_variance(q, p, name, **options), sampler.probs @ (gradients - mean) ** 2
    )


def test_a_recipe_brings_its_placement_unless_one_is_given():
    pair = Categorical(Q), Categorical(P)
    for name in ("verl/kl", "nemo-rl/k3", "trl-grpo/k3-ratio", "verl/k3+", "open-instruct/3"):
        assert_allclose(akl.expected_gradient(*pair, name), TRUE_GRADIENT)
    assert_allclose(akl.expected_gradient(*pair, "verl/kl", placement="loss"), 0, atol=1e-15)
    assert_array_equal(akl.expected_gradient(*pair, "sb3/k3"), 0)


@pytest.mark.parametrize("function", [akl.expected_gradient, akl.gradient_variance])
def test_naming_a_default_changes_nothing(function):
    pair, stale = (Categorical(Q), Categorical(P)), Categorical(STALE)
    shown = {
        key: inspect.signature(function).parameters[key].default for key in ("placement", "weight")
    }
    for name in RECIPES:
        own = {"placement": akl.recipe(name).placement, "weight": akl.recipe(name).weight}
        expected = function(*pair, name, sampler=stale)
        for named in (shown, own, *({key: value} for key, value in own.items())):
            assert_array_equal(function(*pair, name, sampler=stale, **named), expected)


def test_a_recipe_keeps_its_weight_and_q_may_be_named_as_the_sampler():
    q, p = Categorical([0.8, 0.2]), Categorical([0.5, 0.5])
    found = akl.expected_gradient(q, p, "trl-grpo/k3-ratio", placement="loss")
    assert found[0] == pytest.approx(0.8 * 0.2 * math.log(4))
    q, p = random_policies(2)
    assert_array_equal(
        akl.expected_gradient(q, p, "k3", sampler=q), akl.expected_gradient(q, p, "k3")
    )
    with pytest.raises(ValueError, match="on-policy"):
        akl.expected_gradient(q, p, "k3", sampler=p)


def test_gradients_with_banned_and_underflowing_tokens():
    q, p = Categorical(logits=[0, -2000, -math.inf]), Categorical([0.5, 0.5, 0])
    assert_allclose(akl.expected_gradient(q, p, "k3"), [0.5, -0.5, 0])
    with pytest.raises(ValueError, match="no gradient"):
        akl.expected_gradient(q, p, "k3", sampler=Categorical([0, 0, 1]))


def test_sequence_gradients_match_finite_differences():
    q, p = random_policies(2)

    def differences(function):
        steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
        values = [
            [function(MarkovPolicy(logits=q.logprobs + s * step, max_length=5)) for s in (1, -1)]
            for step in steps
        ]
        return (np.array(values) @ [1, -1]).reshape(3, 3) / 2e-6

    whole = akl.expected_gradient(q, p, "k1", placement="reward")
    assert_allclose(whole, differences(lambda moved: akl.kl(moved, p)), atol=1e-8)
    # With q as the sampler, the prefixes stay put while the policy moves.
    for name, weight, statistic in [("k3", None, "token-k3"), ("k3", "ratio", "rao-blackwell")]:
        per_token = akl.expected_gradient(q, p, name, weight=weight)
        expected = differences(
            lambda moved, s=statistic: akl.exact_moments(moved, p, s, sampler=q).mean
        )
        assert_allclose(per_token, expected, atol=1e-8)
        assert np.abs(per_token - whole).max() > 0.01


@pytest.mark.parametrize("name", FRAMEWORKS["value"])
def test_recipes_match_their_frameworks(library, name):
    inputs = [library.array(FRAMEWORKS[key], np.float32) for key in ("logprob", "ref_logprob")]
    assert_allclose(library.numpy(akl.recipe(name)(*inputs)), FRAMEWORKS["value"][name], rtol=1e-6)
    assert_allclose(
        library.numpy(akl.recipe(name).slope(*inputs)), FRAMEWORKS["slope"][name], rtol=1e-6
    )


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("weight", [None, "ratio", "detached"])
def test_slope_is_what_autograd_gives(name, weight):
    torch = Library("torch")
    logprob = torch.array([*FRAMEWORKS["logprob"], -100, -0.5, math.nan], np.float32)
    ref = torch.array([*FRAMEWORKS["ref_logprob"], -1, -25.5, 0], np.float32)
    options = {
        "mask": [1] * 10 + [0],
        "sampler_logprob": logprob + torch.array([0.3] * 9 + [2, 0], np.float32),
    }
    recipe = replace(akl.recipe(name), weight=weight)
    found = torch.numpy(recipe.slope(logprob, ref, **options))
    expected = torch.gradient(lambda x: recipe(x, ref, **options), logprob)
    # With a ratio, autograd's two terms of size r cancel to rounding, where r is large.
    slack = 1e-6 * np.exp(np.minimum(torch.numpy(ref - logprob), 88)) * (weight == "ratio")
    with np.errstate(invalid="ignore"):
        assert (
            np.isclose(found, expected, rtol=1e-5, equal_nan=True)
            | (np.abs(found - expected) < slack)
        ).all()


def test_recipes_keep_their_flaws():
    assert akl.recipe("grpo/clip50")(np.float16(-12), np.float16(0)) == math.inf
    assert np.isnan(akl.recipe("openrlhf/k3").slope(-100.0, 0.0))
    assert (
        akl.recipe("trl-grpo")(
            0.0, np.random.default_rng(0).normal(0, 1e-4, 100).astype(np.float32)
        ).min()
        < 0
    )


@pytest.mark.parametrize(
    "name", ["trl-grpo/k3", "trl-ppo/k3", "open-instruct/2", "verl/low_var_kl"]
)
def test_bfloat16_in_numpy_rounds_as_torch_does(name):
    torch = pytest.importorskip("torch")
    d = torch.tensor(np.random.default_rng(0).normal(0, 0.1, 1000)).bfloat16()
    ours = akl.recipe(name)(0.0, d.float().numpy().astype(ml_dtypes.bfloat16))
    assert_array_equal(ours.astype(np.float32), akl.recipe(name)(0.0, d).float().numpy())


def test_explanations_are_computed():
    low, high = clamp_range(akl.recipe("verl/low_var_kl"))
    assert_allclose(akl.k3(0, [low, high]), 10)
    assert clamp_range(akl.recipe("grpo/clip50")) == pytest.approx((-50, 50))
    assert "KL(p‖q), not" in explain(akl.recipe("trl-grpo/k3"))["Gradient"]
    assert "only noise" in explain(akl.Recipe("mine", estimator="k1"))["Gradient"]
    assert "no divergence" in explain(akl.recipe("trl-ppo/k3"))["Gradient"]
    with pytest.raises(ValueError, match="did you mean 'verl/low_var_kl'"):
        akl.recipe("verl/lowvar")


@pytest.mark.parametrize("compiled", [False, True])
def test_kl_penalty_has_the_value_and_gradient_of_the_kl(autograd, compiled):
    logprob, ref, stale = (autograd.array(np.log(side)) for side in (Q, P, STALE))
    penalties = [partial(akl.kl_penalty, ref_logprob=ref, sampler_logprob=s) for s in (None, stale)]
    if compiled:
        values, slopes = compiled_together(autograd, penalties)([logprob, logprob])
    else:
        values = [autograd.numpy(penalty(logprob)) for penalty in penalties]
        slopes = [autograd.gradient(penalty, logprob) for penalty in penalties]
    for chances, value, slope in zip((Q, STALE), values, slopes, strict=True):
        assert chances @ value == pytest.approx(0.36095769390256166)
        weighted = chances * slope
        assert_allclose(weighted - Q * weighted.sum(), TRUE_GRADIENT)


def test_kl_penalty_at_the_edges(autograd):
    logprob = autograd.array([-1, -31, math.nan, -200, -math.inf], np.float32)
    ref, sampler = (
        autograd.array([-1] * 5, np.float32),
        autograd.array([-1, -31, math.nan, -2, -2], np.float32),
    )

    def penalty(x, clip=None):
        return akl.kl_penalty(x, ref, sampler_logprob=sampler, mask=[1, 1, 0, 1, 1], clip=clip)

    assert_allclose(
        autograd.numpy(penalty(logprob)), [0, math.exp(30), 0, math.e, math.e], rtol=1e-6
    )
    assert_array_equal(autograd.gradient(penalty, logprob), [0, -30, 0, 0, 0])
    assert_array_equal(autograd.gradient(lambda x: penalty(x, clip=5), logprob), [0, -5, 0, 0, 0])


def usual(d):
    return np.exp(d) - d - 1


@pytest.mark.parametrize(
    "function",
    [
        akl.k1,
        akl.k2,
        akl.k3,
        akl.kl_penalty,
        lambda a, b: usual(b - a),
        lambda a, b: akl.k3(a, b, clip=0.5),
        lambda a, b: akl.control_variate(a, b, coefficient=0.3),
        lambda a, b: np.minimum(akl.k2(a, b), 1),
        *(recipe for recipe in RECIPES.values() if recipe.estimator != "abs"),
    ],
)
def test_conformance_passes(function):
    assert akl.check_estimator(function).passed


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a, b: usual(a - b), "flipped"),
        (lambda a, b: b - a, "sign"),
        (lambda a, b: -usual(b - a), "sign"),
        (lambda a, b: usual(b - a) / math.log(2), "bits"),
        (lambda a, b: (a - b) / math.log(10), "base-10"),
        (lambda a, b: usual(b - a) + 1, "−1 is missing"),
        (lambda a, b: np.expm1(b - a), "log r is missing"),
        (lambda a, b: usual(np.exp(b - a)), "ratio is used"),
        (lambda a, b: (a - b) ** 2, "biased"),
        (lambda a, b: np.abs(a - b), "biased"),
        (lambda a, b: np.maximum(a - b, 0), "biased"),
        (lambda a, b: 0 * a, "missing"),
        (lambda a, b: a * np.nan, "biased"),
        (lambda a, b: (b - a) ** 2 / 2 + (b - a) ** 3 / 6, "biased"),
        (lambda a, b: (a - b).mean(), "shape"),
        (lambda a, b: akl.f_divergence(a, b, "kl(p||q)"), "KL(p‖q)"),
        (lambda a: a, "TypeError"),
    ],
)
def test_conformance_fails_and_names_the_cause(function, cause):
    result = akl.check_estimator(function)
    assert not result.passed
    assert not result
    assert cause in result.checks[0].reason
    assert all(check.example for check in result.checks)


def in_one_shape(function, library):
    """Pad what jax is given, since it compiles each operation anew for each shape."""
    if library != "jax" or isinstance(function, str):
        return function
    pad = Library("jax").module.numpy.pad

    def padded(*sides):
        length = sides[0].shape[1]
        return function(*(pad(side, [(0, 0), (0, 2000 - length)]) for side in sides))[:, :length]

    return padded


def notes(function, library="numpy"):
    function = in_one_shape(function, library)
    return {
        c.name: c.reason
        for c in akl.check_estimator(function, library=library).checks
        if c.status == "note"
    }


def test_conformance_notes():
    assert list(notes(akl.k3)) == ["overflow"]
    assert "k2" in notes(akl.k2)["unbiased"]
    assert "rounding" in notes(lambda a, b: usual(b - a))["sign"]
    assert "12 in float16" in notes(akl.recipe("grpo/clip50"))["overflow"]
    assert "2.61 and -11" in notes(akl.recipe("verl/low_var_kl"))["clamp"]


def test_conformance_reports_what_the_gradient_descends(autograd):
    assert "descends KL(p‖q)" in notes(akl.k3, library=autograd.name)["gradient"]
    assert "zero" in notes(akl.k1, library=autograd.name)["gradient"]
    assert "gradient" not in notes(akl.kl_penalty, library=autograd.name)
    flipped = in_one_shape(lambda a, b: akl.k3(b, a), autograd.name)
    assert "flipped" in akl.check_estimator(flipped, library=autograd.name).checks[0].reason
    assert not akl.check_estimator(flipped, library=autograd.name).passed


def test_conformance_names_a_gradient_that_fails_at_extreme_ratios(autograd):
    xp = autograd.module if autograd.name == "torch" else autograd.module.numpy

    def clamped(a, b):
        return xp.clip(xp.exp(b - a) - (b - a) - 1, -10, 10)

    def weight_outside_the_clip(a, b):
        return xp.exp(a - detach(a)) * akl.k3(a, b, clip=20)

    for function, words in {
        clamped: "NaN at a log-ratio of 94",
        weight_outside_the_clip: "+4.85e+08 at a log-ratio of 25, which pushes q away",
    }.items():
        assert words in notes(function, library=autograd.name)["extreme-gradient"]
    for sound in (akl.kl_penalty, "nemo-rl", "openrlhf/k3-unbiased"):
        assert not {"gradient", "extreme-gradient"} & notes(sound, library=autograd.name).keys()
