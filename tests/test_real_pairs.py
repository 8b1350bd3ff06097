"""Real pairs. Oracles: the whole vocabulary, and the exact KL that was saved beside each draw."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, holes_in
from numpy.testing import assert_allclose
from pytest import approx
from scipy.special import log_softmax

import approxkl as akl
from approxkl._core.storage import checksum
from approxkl.distributions import condensed, fidelity
from approxkl.io import benchmark
from approxkl.io.rollouts import OUTCOME_FIELDS, save

every_pair = pytest.mark.parametrize("name", benchmark.BUNDLED)
ESTIMATORS = [*fidelity.CHECKED, *fidelity.CHECKED_HEADS]


def vocabularies(noise, count=6, size=5000):
    """Return log q and log p at some positions. The noise has a heavy tail, as real models' has."""
    rng = np.random.default_rng(0)
    logits = -np.linspace(1, 2.5, count)[:, None] * np.log(rng.permutation(size) + 1)
    other = logits + noise * rng.standard_t(6, size=logits.shape)
    return log_softmax(logits, axis=1), log_softmax(other, axis=1)


def histogram(q, p):
    torch = pytest.importorskip("torch")
    return condensed.Histogram(
        *(x.numpy() for x in condensed.histogram_of(*map(torch.tensor, (q, p))))
    )


def recorded(q, p, path="mine.npz"):
    """Save six positions as three sequences of 1, 2 and 3 tokens, of which two share a prompt."""
    mask = np.tri(3, dtype=bool)
    outcomes = condensed.condensed(histogram(q, p))
    arrays = {"logprob": q[:, 0], "ref_logprob": p[:, 0]} | dict(
        zip(OUTCOME_FIELDS, outcomes, strict=True)
    )
    for name, values in arrays.items():
        arrays[name] = np.zeros((3, 3, *values.shape[1:]), values.dtype)
        arrays[name][mask] = values
    save(arrays | {"mask": mask, "group": np.array([7, 3, 3])}, Path(path))
    return path


def whole(q, p):
    return [
        (akl.Categorical(logits=a), akl.Categorical(logits=b)) for a, b in zip(q, p, strict=True)
    ]


@pytest.mark.parametrize("noise", [0.02, 2])
def test_a_condensed_pair_has_the_moments_of_the_whole_vocabulary(noise):
    q, p = vocabularies(noise)
    real, rows = akl.real_pair(recorded(q, p)), whole(q, p)
    kl = np.mean([akl.kl(*row) for row in rows])
    assert akl.kl(*real) == approx(kl, rel=0.005)
    assert akl.kl(*real[::-1]) == approx(np.mean([akl.kl(b, a) for a, b in rows]), rel=0.005)
    assert akl.entropy(real[0]) == approx(np.mean([akl.entropy(a) for a, _ in rows]), rel=0.005)
    for name in ESTIMATORS:
        each = [akl.exact_moments(*row, name) for row in rows]
        means, cost = np.array([one.mean for one in each]), 1 + (name == "two-sided")
        spread = math.sqrt(np.mean([one.variance for one in each]) + cost * means.var())
        found = akl.exact_moments(*real, name)
        assert found.mean == approx(means.mean(), abs=0.005 * kl), name
        assert found.std == approx(spread, rel=0.02), name
        assert found.prob_negative == approx(np.mean([one.prob_negative for one in each]), abs=0.01)


def test_the_check_notices_a_careless_condensing(monkeypatch):
    q, p = vocabularies(2)
    fine, exact = histogram(q, p), (np.exp(q) * (q - p)).sum(axis=1)

    def errors():
        outcomes = condensed.condensed(fine)
        return fidelity.errors_of(exact, outcomes, fidelity.compared(fine, outcomes))

    assert errors().are_small
    monkeypatch.setattr(condensed, "_bins_of", lambda q, _: 0 * q + np.arange(128) // 43)
    assert errors().kl > 0.005 and errors().spread > 0.02


def test_a_rare_token_that_carries_k3s_variance_is_not_diluted():
    q, p = vocabularies(0.5)
    rare = np.argsort(q[0])[:3]
    q[:, rare], p[:, rare] = [-21, -27, -27], [-18, -16, -9.5]
    real, rows = akl.real_pair(recorded(q, p)), whole(q, p)
    variance = np.mean([akl.exact_moments(*row, "k3").variance for row in rows])
    assert akl.exact_moments(*real, "k3").variance == approx(variance, rel=0.04)


def test_the_check_is_not_misled_by_a_softmax_that_sums_to_a_little_over_1():
    q, p = vocabularies(2)
    fine, exact = histogram(q + 1e-4, p), (np.exp(q) * (q - p)).sum(axis=1)
    outcomes = condensed.condensed(fine)
    assert fidelity.errors_of(exact, outcomes, fidelity.compared(fine, outcomes)).are_small


@pytest.mark.parametrize("banned", [0, 1])
def test_banned_tokens_survive_condensing(banned):
    sides = np.array(vocabularies(0.1))
    sides[banned] = log_softmax(np.where(sides[banned] > -9, sides[banned], -math.inf), axis=1)
    real, rows = akl.real_pair(recorded(*sides)), whole(*sides)
    assert akl.kl(*real) == approx(np.mean([akl.kl(*row) for row in rows]), rel=0.005)
    k3 = np.mean([akl.exact_moments(*row, "k3").mean for row in rows])
    assert akl.exact_moments(*real, "k3").mean == approx(k3, rel=0.005)


@pytest.mark.parametrize("estimator", ["k3", "top-k/truncated", "top-k/auto"])
def test_gradients_are_those_of_the_whole_vocabulary(estimator):
    q, p = vocabularies(0.5)
    real = akl.real_pair(recorded(q, p))
    found = akl.expected_gradient(*real, estimator), akl.gradient_variance(*real, estimator)
    assert found[0].shape == real[0].logprobs.shape
    for at, row in enumerate(whole(q, p)):
        mean, variance = (
            akl.expected_gradient(*row, estimator),
            akl.gradient_variance(*row, estimator),
        )
        tokens = real[0].tokens[at][:32]
        assert_allclose(found[0][at, :32], mean[tokens] / 6, atol=0.005 * abs(mean).max())
        spread = ((variance + mean**2) / 6 - (mean / 6) ** 2)[tokens]
        assert_allclose(found[1][at, :32], spread, atol=0.02 * spread.max())


def test_the_top_k_study_s_angles_are_those_of_the_whole_vocabulary():
    q, p = vocabularies(0.5)
    config = {"kind": "top-k", "pairs": [{"real": recorded(q, p)}], "heads": "q", "k": 5}
    table = akl.run_study(config).table.query("direction == 'KL(q‖p)'")
    true = np.ravel([akl.expected_gradient(*row, "k1", placement="reward") for row in whole(q, p)])
    for name, angle in zip(table["estimator"], table["exact_angle"], strict=True):
        own = np.ravel([akl.expected_gradient(*row, {"name": name, "k": 5}) for row in whole(q, p)])
        cosine = own @ true / np.linalg.norm(own) / np.linalg.norm(true)
        assert angle == approx(math.degrees(math.acos(cosine)), abs=0.2)


def test_sequences_and_prompts_are_drawn_whole_at_equal_cost():
    q, p = vocabularies(0.5)
    real, lengths = akl.real_pair(recorded(q, p)), []
    assert real[0].sequence.tolist() == [0, 1, 1, 2, 2, 2]
    assert real[0].prompt.tolist() == [1, 0, 0, 0, 0, 0]

    def summed(logprob, ref_logprob, mask):
        lengths.append(mask.sum(axis=-1))
        return ((logprob - ref_logprob) * mask).sum(axis=-1)

    row = akl.simulate(*real, samples=100, replicates=400, estimators=summed, rng=0).iloc[0]
    assert len(drawn := max(lengths, key=len)) == 50 * 400 and set(drawn) == {1, 2, 3}
    each = [akl.exact_moments(*one, "k1") for one in whole(q, p)]
    means, variances = np.array([(one.mean, one.variance) for one in each]).T
    variance = (
        variances.sum() / 3 + np.bincount(real[0].sequence, means).var()
    )  # of a sequence's sum
    assert abs(row["rmse"] - math.sqrt(variance / 50) / 2) < 4 * row["rmse_se"]

    config = {"pairs": [{"real": "mine.npz"}], "estimators": "k1", "figures": "distance"}
    found = akl.run_study(config | {"samples": 10}).table.iloc[0]
    gaps = means - means.mean()
    by_prompt = (variances.sum() + gaps[0] ** 2 + gaps[1:].sum() ** 2) / 6
    assert found["exact_noise"] == approx(math.sqrt(variances.mean()), rel=0.02)
    assert found["exact_draws_by_prompt"] == approx(by_prompt / (0.1 * means.mean()) ** 2, rel=0.04)


def test_a_pair_of_a_user_s_own_is_opened_from_its_path_its_rollouts_or_a_config():
    Path("sub").mkdir()
    path = recorded(*vocabularies(0.5), "sub/mine.npz")
    kl, rollouts = akl.kl(*akl.real_pair(Path(path))), akl.read_rollouts(path)
    assert akl.kl(*akl.real_pair(rollouts)) == kl
    first = replace(rollouts, mask=rollouts.mask & (np.arange(3) == 0))
    assert len(akl.real_pair(first)[0].logprobs) == 3
    Path("sub/a.toml").write_text('samples = 100\npairs = [{ real = "mine.npz" }]')
    study = akl.run_study("sub/a.toml", out="results")
    assert set(study.table["true_kl"]) == {kl} and "mine.npz" in study.figures["bias"].details
    Path(path).unlink()
    assert akl.read_study("results/a").findings == study.findings


def test_the_set_is_what_it_says():
    table = akl.real_pairs()
    assert len(table) >= 8 and table["name"].str.split("/").str[0].nunique() == 2
    assert (
        table["kl"].is_monotonic_increasing and table["kl"].min() < 0.001 < 0.7 < table["kl"].max()
    )
    assert table["positions"].min() >= 1500 and table["prompts"].min() >= 48
    files = [benchmark.file_of(name).read_bytes() for name in sorted(benchmark.BUNDLED)]
    assert sum(map(len, files)) < 10**7
    # Results name the version, so other files need another one.
    assert (benchmark.VERSION, checksum(b"".join(files))[:12]) == (1, "fa3148ca4279")
    manual = (ROOT / "docs/real-models.md").read_text("utf-8")
    assert all(
        f"| `{row.name}` |" in manual and f" {row.kl:.2g} |" in manual for row in table.itertuples()
    )


@every_pair
def test_a_bundled_pair_agrees_with_what_was_drawn_and_checked(name):
    (q, p), saved = akl.real_pair(name), akl.read_rollouts(benchmark.file_of(name))
    assert akl.kl(q, p) == approx(saved.exact_kl[saved.mask].mean(dtype=float), rel=0.005)
    assert fidelity.Errors(*np.load(benchmark.file_of(name))["condensing_errors"]).are_small
    position, column = np.nonzero(q.tokens == saved.tokens[saved.mask][:, None])
    assert position.size > 0.5 * len(q.tokens)
    for side, logprob in ((q, saved.logprob), (p, saved.ref_logprob)):
        found = side.logprob(np.column_stack([position, column]))
        assert_allclose(found, logprob[saved.mask][position], rtol=2e-3, atol=2e-3)
    # The recorded tokens are draws of q, so they fall outside the lists as often as q says.
    pooled = np.exp(q.logprobs[:, condensed.LISTED :]).sum(axis=1)
    assert abs(len(pooled) - position.size - pooled.sum()) < 4 * math.sqrt(pooled @ (1 - pooled))


@every_pair
def test_top_k_auto_is_unbiased_and_quieter_than_both_other_forms(name):
    q, p = akl.real_pair(name)
    auto, k1, k3 = (akl.exact_moments(q, p, f"top-k/{form}") for form in ("auto", "k1", "k3"))
    floor = akl.exact_moments(q, p, "rao-blackwell").variance  # which is the positions' own
    assert abs(auto.bias) < 1e-9 * akl.kl(q, p)
    assert auto.variance - floor < min(k1.variance, k3.variance) - floor


@pytest.mark.parametrize("name", ["smollm2/int8", "smollm2/base"])
def test_top_k_auto_has_the_gradient_of_the_kl(name):
    q, p = akl.real_pair(name)
    true = akl.expected_gradient(q, p, "k1", placement="reward")
    found = akl.expected_gradient(q, p, "top-k/auto")
    assert np.linalg.norm(found - true) < 1e-5 * np.linalg.norm(true)


def test_fresh_draws_agree_with_the_exact_moments():
    q, p = akl.real_pair("smollm2/int8")
    names = ["k1", "k3", "binary", "two-sided", "top-k/auto", "top-k/bucket", "rao-blackwell"]
    table = akl.simulate(q, p, samples=1000, replicates=300, estimators=names, rng=0)
    error = table["exact_std"] / math.sqrt(300_000)
    assert (abs(table["bias"] - table["exact_bias"]) < 4 * error).all()
    assert (abs(table["std"] - table["exact_std"]) < 4 * table["std_se"]).all()
    x = q.sample(300_000, rng=0)
    assert abs(akl.k1(q.logprob(x), p.logprob(x)).mean() - akl.kl(q, p)) < 4 * error[0]


def test_a_user_s_estimator_of_both_sides_has_exact_moments():
    def both(logprob, ref_logprob, logprob_at_p, ref_logprob_at_p):
        sides = (logprob, ref_logprob), (logprob_at_p, ref_logprob_at_p)
        return sum(akl.k3(a, b) / (1 + np.exp(b - a)) for a, b in sides)

    real = akl.real_pair(recorded(*vocabularies(0.5)))
    found, built_in = (akl.exact_moments(*real, one) for one in (both, "two-sided"))
    assert (found.mean, found.variance) == approx((built_in.mean, built_in.variance))


@pytest.mark.parametrize(
    "keys",
    [
        {"samples": 64, "figures": ["bias", "spread", "sign", "values", "mean", "directions"]},
        {"samples": 64, "divergence": "total-variation"},
        {"kind": "control-variate", "samples": 64, "replicates": 10},
        {"kind": "intervals", "clusters": 16, "replicates": 20},
        {"kind": "arithmetic", "samples": 1000, "formulas": [{"name": "plain"}]},
        {
            "kind": "gradients",
            "recipes": ["trl-grpo/k3"],
            "estimators": [{"name": "top-k/k1", "k": 2}],
        },
    ],
    ids=lambda keys: keys.get("kind", keys.get("divergence", "moments")),
)
def test_real_pairs_go_in_every_kind_of_study(keys):
    pairs = [{"real": "smollm2/int8"}, {"name": "own", "real": recorded(*vocabularies(0.5))}]
    study = akl.run_study(keys | {"pairs": pairs})
    assert set(study.table["pair"]) == {"smollm2/int8", "own"} and not holes_in(study)
    if keys.get("kind") == "intervals":
        assert set(study.table["unit"]) == {"group"}


def test_a_study_names_the_version_needs_no_torch_and_opens_under_a_later_set(monkeypatch):
    Path("a.toml").write_text(
        'samples = 64\nestimators = "top-k/auto"\npairs = { real = "gpt2/int8" }'
    )
    code = "import sys; sys.modules['torch'] = None\n"
    code += "import approxkl; approxkl.run_study('a.toml', out='r')"
    subprocess.run([sys.executable, "-c", code], check=True)
    config = json.loads(Path("r/a/manifest.json").read_bytes())["config"]
    assert config["pairs"][0]["real_version"] == 1
    monkeypatch.setattr(benchmark, "VERSION", 2)
    monkeypatch.setattr(benchmark, "BUNDLED", {})
    assert "version 1" in akl.read_study("r/a").figures["spread"].details
    with pytest.raises(ValueError, match="has version 2 of the real pairs, not 1"):
        akl.run_study(config)


def test_what_is_no_real_pair_is_refused():
    q, p = akl.real_pair("smollm2/int8")
    padded = replace(akl.read_rollouts(recorded(*vocabularies(1))), mask=np.ones((3, 3)))
    mistakes = {
        "did you mean 'smollm2/int8'": lambda: akl.real_pair("smolm2/int8"),
        "no such file": lambda: akl.real_pair("absent.npz"),
        "a file or Rollouts": lambda: akl.real_pair(3),
        "holds no next-token distributions": lambda: akl.real_pair(akl.example_rollouts()),
        "only recorded ones": lambda: akl.real_pair(padded),
        "recorded apart": lambda: akl.kl(q, akl.real_pair("smollm2/base")[1]),
        "keeps only each side's top 32": lambda: akl.exact_moments(
            q, p, {"name": "top-k/k1", "k": 33}
        ),
        "takes 17.* draws": lambda: akl.simulate(q, p, samples=4, estimators=lambda a, b, mask: a),
        "drop the rest": lambda: akl.run_study({"pairs": [{"real": "gpt2/int8", "q": q}]}),
        "real: unknown real pair": lambda: akl.run_study({"pairs": [{"real": "gpt3/int8"}]}),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            mistake()


def test_a_measured_row_is_not_trusted_where_k3_has_a_tail_that_draws_miss():
    @akl.per_batch
    def of_a_batch(logprob, ref_logprob):
        return akl.k3(logprob, ref_logprob).mean(axis=-1)

    estimators = {
        "tokens": lambda a, b, mask: akl.k3(a, b),
        "batch": of_a_batch,
        "product": lambda a, b, mask: akl.k3(a.sum(-1), b.sum(-1)),
        "tame": lambda a, b, mask: akl.k1(a, b),
    }

    def trusted(name):
        settings = {"samples": 1024, "replicates": 300, "estimators": estimators, "rng": 0}
        table = akl.simulate(*akl.real_pair(name), **settings)
        return set(table["estimator"][table["reliable"]])

    assert trusted("smollm2/int8") == set(estimators)
    assert trusted("gpt2/int4") == {"tame"}  # k3's spread is 70, and these draws typically show 0.2
    assert trusted("smollm2/grpo-32") & {"tokens", "product"} == {"tokens"}


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_the_textbook_bucket_has_its_mean_and_gradient_where_tails_are_tiny(library):
    xp = pytest.importorskip(library)

    def textbook(head_logprob, head_ref_logprob):
        q, p = xp.exp(head_logprob), xp.exp(head_ref_logprob)
        tails = 1 - q.sum(-1), 1 - p.sum(-1)
        return (q * (head_logprob - head_ref_logprob)).sum(-1) + tails[0] * xp.log(
            tails[0] / tails[1]
        )

    q, p = akl.real_pair("smollm2/bfloat16")
    means = [akl.exact_moments(q, p, one).mean for one in (textbook, "top-k/bucket")]
    found, ours = (akl.expected_gradient(q, p, one) for one in (textbook, "top-k/bucket"))
    assert means[0] == approx(means[1], rel=1e-5)
    assert np.linalg.norm(found - ours) < 1e-4 * np.linalg.norm(ours)


def test_an_estimator_that_takes_only_its_own_batch_size_still_runs():
    @akl.per_batch
    def in_tens(logprob, ref_logprob):
        return np.median(akl.k3(logprob, ref_logprob).reshape(len(logprob), 10, 10).mean(-1), -1)

    table = akl.simulate(
        *akl.real_pair("gpt2/int4"), samples=100, replicates=50, estimators=in_tens, rng=0
    )
    assert table["mean"][0] > 0 and not table["reliable"][0]


def test_measured_needs_and_batches_of_prompts_agree_with_the_exact_ones():
    @akl.per_batch
    def mean_of_k1(logprob, ref_logprob):
        return (logprob - ref_logprob).mean(axis=-1)

    config = {"pairs": [{"real": "smollm2/base"}], "replicates": 1000}
    study = akl.run_study(
        config | {"estimators": "k1", "samples": 256, "figures": "distance"}, estimators=mean_of_k1
    )
    exact, measured = study.table.itertuples()
    assert abs(measured.draws_needed - exact.exact_draws_needed) < 4 * measured.draws_needed_se
    row = akl.run_study(config | {"kind": "intervals", "clusters": 64}).table.iloc[0]
    tokens = 64 * len(akl.real_pair("smollm2/base")[0].prompt) / 48
    expected = 0.1 * row["true_kl"] * math.sqrt(exact.exact_draws_by_prompt / tokens)
    assert row["estimator"] == "k1" and abs(row["rmse"] - expected) < 4 * row["rmse_se"]
