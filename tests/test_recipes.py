"""What frameworks log and descend. Oracles: their formulas in torch, and Stable-Baselines3."""

import re
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from pytest import approx

import approxkl as akl
from approxkl.catalog.recipes import RECIPES

torch = pytest.importorskip("torch")

REAL = akl.example_rollouts()
OLD, REF, MASK = (torch.tensor(a) for a in (REAL.logprob, REAL.ref_logprob, REAL.mask))
NEW, ENGINE = OLD * 0.9, OLD * 1.05
Q, P, STALE = map(akl.Categorical, ([0.8, 0.15, 0.05], [0.4, 0.3, 0.3], [0.6, 0.25, 0.15]))


def k3(logprob, ref=REF):
    return (ref - logprob).exp() - (ref - logprob) - 1


def token_mean(values):
    return float(values[MASK].double().mean())


def mean_of_means(values):
    return float(((values * MASK).sum(1) / MASK.sum(1)).mean())


def would_log(cli, *arguments):
    printed = " ".join(cli("explain", *arguments)[1].split())
    return float(re.search(r"it would log (\S+),", printed)[1]), "lacks" in printed


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trl-grpo", token_mean(k3(NEW) * (NEW - OLD).exp())),
        ("trl-grpo/k3", token_mean(k3(NEW))),
        ("trl-rloo", token_mean(OLD - REF)),
        ("verl/kl", mean_of_means(OLD - REF)),
        ("verl/kl --placement loss", token_mean(NEW - REF)),
        ("openrlhf", mean_of_means((OLD - REF).clamp(-10, 10))),
        ("openrlhf/k3 --placement Reward", mean_of_means(k3(OLD).clamp(max=10))),
        ("openrlhf/k3-unbiased", token_mean(k3(NEW).clamp(max=10))),
        ("nemo-rl", token_mean(k3(NEW).clamp(max=10))),
        ("nemo-rl/k3", token_mean((k3(NEW) * (NEW - ENGINE).exp()).clamp(max=10))),
        ("slime", mean_of_means(NEW - REF)),
        ("sb3", token_mean(k3(OLD, NEW))),
    ],
)
def test_it_would_log_the_trainers_number(cli, name, expected):
    names = "old_log_probs", "log_probs", "ref_log_prob", "rollout_log_probs", "mask"
    torch.save(dict(zip(names, (OLD, NEW, REF, ENGINE, MASK), strict=True)), "a.pt")
    first, *flags = name.split()
    assert would_log(cli, first, "a.pt", *flags) == (approx(expected, rel=2e-5), False)


def test_it_computes_in_the_files_type_and_says_what_the_file_lacks(cli):
    logprob, ref = OLD.bfloat16(), (OLD * 1.01).bfloat16()
    torch.save({"per_token_logps": logprob, "ref_per_token_logps": ref, "mask": MASK}, "a.pt")
    expected = token_mean(k3(logprob, ref))
    assert expected != approx(token_mean(k3(logprob.double(), ref.double())), rel=0.05)
    assert would_log(cli, "trl-grpo/k3", "a.pt") == (approx(expected, rel=1e-5), False)
    assert would_log(cli, "trl-grpo", "a.pt")[1] and would_log(cli, "nemo-rl/k3", "a.pt")[1]


def test_a_fixed_length_that_the_file_lacks_is_taken_as_its_width(cli):
    sides = {"per_token_logps": OLD[:5], "ref_per_token_logps": REF[:5], "mask": MASK[:5]}
    torch.save(sides, "a.pt")
    Path("mine.toml").write_text('aggregate = "seq-mean-token-sum-norm"')
    expected = float((k3(OLD) * MASK)[:5].sum(1).mean()) / MASK.shape[1]
    assert would_log(cli, "mine.toml", "a.pt") == (approx(expected, rel=2e-5), True)


def test_it_gives_what_the_real_trl_logged_on_a_second_pass(cli):
    pytest.importorskip("trl")
    from trainer import make_trainer, save_model

    save_model("model")
    trainer = make_trainer("model", "out", num_iterations=2, max_steps=4)
    akl.watch(trainer, dump="dumps")
    trainer.train()
    logged = trainer.state.log_history[3]["kl"]
    assert would_log(cli, "trl-grpo", "dumps/step_4_mb0_rank0.npz")[0] == approx(logged, rel=1e-5)
    assert would_log(cli, "trl-grpo/k3", "dumps/step_4_mb0_rank0.npz")[0] != approx(
        logged, rel=0.01
    )


def test_a_bare_name_follows_the_default_and_each_recipe_has_its_releases(cli):
    true = akl.expected_gradient(Q, P, "k1", placement="reward")
    assert_allclose(akl.expected_gradient(Q, P, "trl-grpo"), true)
    assert_allclose(akl.expected_gradient(Q, P, "slime"), 0, atol=1e-12)
    assert "descends KL(q‖p)" in cli("explain", "trl-grpo")[1]
    assert "removed in 1.13.0" in cli("explain", "trl-ppo")[1]
    assert [name for name, one in RECIPES.items() if not one.releases] == ["grpo/clip50"]
    Path("mine.TOML").write_text('weight = "unit"')
    assert "Stale draws bias that" in " ".join(cli("explain", "mine.TOML")[1].split())


@pytest.mark.parametrize("name", ["nemo-rl", "k3"])
def test_nemos_default_weight_does_not_correct_stale_draws(name):
    logits = torch.tensor(Q.logprobs, requires_grad=True)
    logprob = logits.log_softmax(0)
    terms = (logprob - logprob.detach()).exp() * k3(logprob, torch.tensor(P.logprobs))
    (torch.tensor(STALE.probs) @ terms).backward()
    found = akl.expected_gradient(
        Q, P, name, sampler=STALE, weight="unit" if name == "k3" else None
    )
    assert_allclose(found, logits.grad)
    corrected = akl.expected_gradient(Q, P, "nemo-rl/k3", sampler=STALE)
    assert_allclose(corrected, akl.expected_gradient(Q, P, "nemo-rl"))
    assert np.abs(found - corrected).max() > 0.05


def test_openrlhfs_mended_k3_and_its_unbiased_gradient():
    d, log_weight = torch.tensor([-10.5, 0.5, 30, 94]), torch.tensor([0, -1, 5.0, 0])
    for name, slopes in {
        "openrlhf/k3-clipped": [1 - np.exp(-10.5), 1 - np.exp(0.5), 0, 0],
        "openrlhf/k3-unbiased": [10.5, -0.5 / np.e, -300, -94],
    }.items():
        logprob = torch.full((4,), -100.0, requires_grad=True)
        values = akl.recipe(name)(logprob, d - 100, sampler_logprob=-100 - log_weight)
        values.sum().backward()
        assert_allclose(values.detach(), [9.500028, 0.148721, 10, 10], rtol=1e-4)
        assert_allclose(logprob.grad, slopes, rtol=1e-5)


@pytest.mark.parametrize("text", ["", "# clip = 20\n"])
def test_an_empty_recipe_file_is_refused(cli, text):
    Path("mine.toml").write_text(text)
    status, printed, error = cli("explain", "mine.toml")
    assert (status, printed) == (2, "") and "mine.toml: it is empty" in error


def test_naming_a_recipes_own_placement_keeps_its_aggregation(cli):
    Path("verl.toml").write_text('aggregate = "seq-mean-token-sum"')
    assert cli("explain", "verl.toml", "--placement", "loss") == cli("explain", "verl.toml")


def test_the_manuals_lines_agree_with_stable_baselines3():
    sb3 = pytest.importorskip("stable_baselines3")
    page = (ROOT / "docs/training.md").read_text("utf-8")
    exec(re.search(r"```python\n(import torch\n.*?)\nmodel = ", page, re.DOTALL)[1], names := {})
    # With one minibatch, a second epoch's approx_kl is that of the policy after the first.
    size = {"n_steps": 256, "batch_size": 256, "learning_rate": 0.01, "seed": 0, "device": "cpu"}
    once = names["MeteredPPO"]("MlpPolicy", "CartPole-v1", n_epochs=1, **size).learn(256)
    twice = sb3.PPO("MlpPolicy", "CartPole-v1", n_epochs=2, **size).learn(256)
    ours, logged = once.logger.name_to_value, twice.logger.name_to_value["train/approx_kl"]
    data = twice.rollout_buffer
    _, logprob, _ = once.policy.evaluate_actions(
        torch.tensor(data.observations), torch.tensor(data.actions).flatten()
    )
    sides = data.log_probs.flatten(), logprob.detach()
    assert akl.estimate(*sides, estimator="k3").value == approx(logged, rel=1e-3) and logged > 1e-3
    each_step = akl.estimate(*sides, groups=range(256))  # the meter had them shuffled
    assert (ours["approxkl/low"], ours["approxkl/high"]) == approx(each_step.interval)
