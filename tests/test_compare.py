"""`compare` and the gate. Oracles: SciPy's t tests, and the real pairs' exact KLs."""

import json
import math
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from pytest import approx
from scipy import stats

import approxkl as akl
from approxkl.io.benchmark import file_of

CASES = runpy.run_path(str(ROOT / "benchmarks/comparing.py"))
batch, kl_of, INPUTS = CASES["batch"], CASES["kl_of"], CASES["INPUTS"]


def with_kls(kls, seed=0, **more):
    """Return a sequence for each KL, of draws from a shifted normal that is that far off."""
    shift, groups = np.sqrt(2 * np.asarray(kls))[:, None], np.arange(len(kls))
    x = np.random.default_rng(seed).normal(size=(len(kls), 10))
    sides = stats.norm.logpdf(x), stats.norm.logpdf(x - shift)
    return akl.Rollouts(*sides, **{"exact_kl": shift**2 / 2 + 0 * x, "groups": groups} | more)


def related(count=40, gap=0.002, seed=0):
    rng = np.random.default_rng(seed)
    first = rng.gamma(4, 0.0025, count)
    return first, first + gap + rng.uniform(-0.001, 0.001, count)


def test_pairing_decides_where_the_two_intervals_overlap():
    first, second = related()
    result = akl.compare(with_kls(first), with_kls(second, seed=1))
    assert result.first.interval[1] > result.second.interval[0]
    test = stats.ttest_rel(second, first)
    assert (result.value, result.value / result.stderr) == approx(
        ((second - first).mean(), test.statistic)
    )
    low, high = test.confidence_interval()
    assert 0 < result.interval[0] <= low and high <= result.interval[1] < high + (high - low)
    assert (result.larger, result.paired, result.basis, result.reliable) == (
        "second",
        40,
        "exact",
        True,
    )
    swapped = akl.compare(with_kls(second, seed=1), with_kls(first))
    assert swapped.larger == "first" and swapped.interval[::-1] == approx(
        -np.array(result.interval)
    )


def test_prompts_are_matched_by_their_text_in_any_order():
    (first, second), texts = related(), np.array([f"prompt {n}" for n in range(80)])
    expected = akl.compare(with_kls(first), with_kls(second, seed=1))
    mine = with_kls(first, prompts=texts[:40])
    with_kls(second[::-1], seed=1, prompts=texts[39::-1]).save("other.npz")
    assert akl.compare(mine, "other.npz").interval == approx(expected.interval)

    apart = akl.compare(mine, with_kls(second, seed=1, prompts=texts[40:]))
    welch = stats.ttest_ind(second, first, equal_var=False)
    assert apart.value / apart.stderr == approx(welch.statistic)
    assert (apart.paired, apart.larger) == (0, None) and "unpaired" in str(apart)

    partly = akl.compare(mine, with_kls(second, seed=1, prompts=[*texts[:30], *texts[70:]]))
    assert expected.stderr < partly.stderr < apart.stderr and "the 30 prompts that both" in str(
        partly
    )


def test_rows_of_the_same_tokens_are_paired_without_labels():
    first, second = related()
    result = akl.compare(with_kls(first, groups=None), with_kls(second, groups=None))
    assert result.same_tokens and result.larger == "second"
    assert not akl.compare(with_kls(first, groups=None), with_kls(second, 1, groups=None)).paired


def test_ragged_prompt_ids_pair_only_if_they_are_the_same():
    for name, seed, start in (("a", 0, 1), ("b", 1, 1), ("c", 2, 100)):
        run = with_kls(related(8)[0], seed)
        rows = {"logprob": run.logprob.tolist(), "ref_logprob": run.ref_logprob.tolist()}
        rows["prompt_ids"] = [list(range(start + 10 * n, start + 11 * n + 1)) for n in range(8)]
        Path(f"{name}.json").write_text(json.dumps(rows))
    assert [akl.compare("a.json", other).paired for other in ("b.json", "c.json")] == [8, 0]


def test_so_many_prompts_as_it_asks_for_do_settle_it():
    """The difference is exactly as estimated, so four in five larger batches should decide."""
    rng = np.random.default_rng(0)

    def compared(noise):
        return akl.compare(with_kls(0.01 - noise), with_kls(0.0105 + noise, seed=1))

    small = compared(np.tile([-0.002, 0.002], 10))
    assert small.larger is None and f"about {small.needed} prompts" in str(small)
    decided = [compared(rng.choice([-0.002, 0.002], small.needed)).larger for _ in range(60)]
    assert stats.binomtest(decided.count("second"), 60, 0.8).pvalue > 1e-3


def test_it_uses_the_best_that_both_hold():
    rng, prompts = np.random.default_rng(0), np.arange(48)
    names = "smollm2/int8", "smollm2/grpo-4"
    for rank, kind in enumerate(INPUTS):
        for other in INPUTS[: rank + 1]:
            result = akl.compare(
                batch(names[0], prompts, kind, rng), batch(names[1], prompts, other, rng)
            )
            assert result.basis == (kind if other == kind else "tokens")
    recordings = [akl.read_rollouts(file_of(name)) for name in names]
    for kind, change in zip(
        INPUTS, ({}, {"exact_kl": None}, {"exact_kl": None, "outcomes": None}), strict=True
    ):
        result = akl.compare(recordings[0], replace(recordings[1], **change))
        assert (result.basis, result.paired, result.larger) == (kind, 48, "second")
        assert result.interval[0] < kl_of(names[1]) - kl_of(names[0]) < result.interval[1]


@pytest.mark.parametrize("kind", INPUTS)
def test_coverage_and_false_verdicts_on_real_pairs_at_16_prompts(kind):
    """These pairs have the most skewed prompts. benchmarks/comparing.py has all of them."""
    names, count = ["gpt2/int8", "smollm2/grpo-4", "smollm2/student", "gpt2/student"], 100
    rows = [row for seed in range(count) for row in CASES["comparisons"](16, kind, seed, names)]
    totals = pd.DataFrame(rows).groupby([0, 1])[2].sum()
    assert totals["coverage"].min() >= stats.binom.ppf(1e-4, count, 0.9)
    for measure in ("false verdicts, paired", "false verdicts, unpaired"):
        assert totals[measure].sum() <= stats.binom.isf(1e-3, 4 * count, 0.07)
    assert totals["decided", "gpt2/int8 and smollm2/student"] == count


def test_an_exact_kls_interval_holds_where_a_few_prompts_carry_it():
    """Student's interval holds in 80% of these batches."""
    rng, count = np.random.default_rng(0), 400
    batches = (batch("gpt2/int8", rng.integers(48, size=16), "exact", rng) for _ in range(count))
    low, high = np.array([akl.audit(one).exact_interval for one in batches]).T
    held = (low < kl_of("gpt2/int8")) & (kl_of("gpt2/int8") < high)
    assert held.sum() >= stats.binom.ppf(1e-3, count, 0.95)


def test_mass_that_no_draw_reaches_misleads_no_verdict():
    """The second p is further off, by mass where q has none. k3 ranks the two the other way."""
    q = akl.Categorical([0.5, 0.5, 0])
    references = akl.Categorical([0.55, 0.45, 0]), akl.Categorical([0.52, 0.474, 0.006])
    truth, rng, wrong = np.diff([akl.kl(q, p) for p in references])[0], np.random.default_rng(0), 0
    assert truth > 0 > np.diff([akl.exact_moments(q, p, "k3").mean for p in references])
    for _ in range(200):
        draws = q.sample((2, 32, 20), rng=rng)
        both = [
            akl.Rollouts(q.logprob(x), p.logprob(x), groups=np.arange(32), on_policy=True)
            for x, p in zip(draws, references, strict=True)
        ]
        wrong += akl.compare(*both).larger == "first"
    assert wrong <= stats.binom.isf(1e-3, 200, 0.025)


def test_draws_that_are_not_qs_give_no_verdict():
    rng, prompts, greedy = np.random.default_rng(0), np.arange(48), CASES["SAMPLERS"]["greedy"]
    both = [batch(name, prompts, "heads", rng, greedy) for name in ("smollm2/int8", "smollm2/int4")]
    result = akl.compare(*both)
    assert (result.reliable, result.larger, result.needed) == (False, None, None)
    assert "[not-drawn]" in str(result)


def test_what_cannot_be_compared_is_refused():
    real = akl.example_rollouts()
    for other, cause in (
        (akl.read_rollouts(file_of("gpt2/int8")), "two tokenizers"),
        (replace(real, ref_logprob=np.roll(real.logprob, 1, axis=1)), "misaligned"),
        (replace(real, exact_kl=real.exact_kl + math.inf), "is inf"),
        (akl.Rollouts(real.logprob[:1], real.ref_logprob[:1], real.mask[:1]), "one sequence"),
        (akl.Rollouts(real.logprob[real.mask], real.ref_logprob[real.mask]), "single draws"),
    ):
        with pytest.raises(ValueError, match=f"cannot be compared.*{cause}"):
            akl.compare(real, other)
    with pytest.raises(ValueError, match="not a dict"):
        akl.compare({}, real)


def test_the_command_prints_it_and_draws_it(cli):
    first, second = related()
    text = np.full((40, 10), r"$\x_%")  # which stays text
    with_kls(first, text=text).save("a_$1.npz"), with_kls(second, text=text).save("b.npz")
    status, printed, _ = cli("compare", "a_$1.npz", "b.npz", "--out", "report")
    assert status == 0 and printed.startswith("The KL of b.npz is larger than that of a_$1.npz.")
    found = json.loads(cli("compare", "a_$1.npz", "b.npz", "--json")[1])
    assert found == akl.compare("a_$1.npz", "b.npz").to_dict() and found["version"] == 1
    table = pd.read_csv("report/comparison/table.csv")
    assert table["value"].tolist() == approx([first.mean(), second.mean(), found["value"]])
    assert pd.read_csv("report/comparison/comparison.csv")["panel"].nunique() == 4
    assert "comparison.png" in Path("report/README.md").read_text("utf-8")
    assert cli("audit", "b.npz", "--out", "report", "--max-kl", 1)[0] == 0
    assert "The KL is below 1." in Path("report/README.md").read_text("utf-8")
    with pytest.raises(ValueError, match="holds no study"):
        akl.read_study("report/comparison")


def test_one_side_may_come_from_a_file_that_both_share(cli):
    runs = [with_kls(kls, exact_kl=None) for kls in related(gap=0.1)]
    np.savez("q.npz", logprob=runs[0].logprob, group=runs[0].groups)
    for name, run in zip("ab", runs, strict=True):
        np.savez(f"{name}.npz", logprob=run.ref_logprob)
    expected = akl.compare(*runs).to_dict()["interval"]
    for files in (
        ["a.npz", "b.npz", "--policy-file", "q.npz"],
        ["q.npz", "q.npz", "--reference-file", "a.npz", "--reference-file", "b.npz"],
    ):
        assert json.loads(cli("compare", *files, "--json")[1])["interval"] == approx(expected)


@pytest.mark.parametrize("kind", INPUTS)
def test_the_gate_follows_the_interval(cli, kind):
    batch("smollm2/int4", np.arange(48), kind, np.random.default_rng(0)).save("a.npz")
    found = json.loads(cli("audit", "a.npz", "--json")[1])
    best = found["exact"] or found["recommended"]
    low, high = best["interval"]
    for limit, status, word in ((high * 1.01, 0, "below"), (low * 0.99, 1, "above")):
        found = cli("audit", "a.npz", "--max-kl", limit)
        assert found[0] == status and f"The KL is {word}" in found[1]
    status, printed, _ = cli("audit", "a.npz", "--max-kl", (best["value"] + high) / 2, "--json")
    gate = json.loads(printed)["gate"]
    # Half of the margin takes four times the prompts, and then more, to be likely to decide.
    assert (status, gate["verdict"]) == (3, "undecided") and 4 * 48 < gate["needed"] < 10 * 48
    assert f"about {gate['needed']} prompts" in gate["message"]


def test_the_gate_lets_nothing_unreliable_pass(cli):
    rng, real = np.random.default_rng(0), akl.example_rollouts()
    batch("smollm2/int4", np.arange(48), "heads", rng, CASES["SAMPLERS"]["greedy"]).save(
        "greedy.npz"
    )
    replace(real, ref_logprob=np.roll(real.logprob, 1, axis=1)).save("shifted.npz")
    akl.Rollouts(real.logprob[:1], real.ref_logprob[:1], real.mask[:1]).save("one.npz")
    for name, cause in (("greedy", "not-drawn"), ("shifted", "misaligned"), ("one", "few dozen")):
        status, printed, _ = cli("audit", f"{name}.npz", "--max-kl", 100)
        assert status == 3 and cause in " ".join(printed.rpartition("\n\n")[2].split())
    assert cli("audit", "greedy.npz", "--max-kl", 0.1)[0] == 1  # by the bound, which still holds
    for limit in ("0", "nan", "-1"):
        assert cli("audit", "one.npz", f"--max-kl={limit}")[0] == 2


def test_one_sequence_s_exact_kl_has_no_upper_end():
    assert akl.audit(with_kls([0.01])).exact_interval == (0, math.inf)


def test_a_run_passes_the_gate_only_if_every_step_does(cli):
    Path("run").mkdir()
    for step, scale in enumerate((1, 10, 1)):
        with_kls(related()[0] * scale).save(f"run/step_{step}.npz")
    assert [cli("audit", "run", "--max-kl", limit)[0] for limit in (1, 0.1, 0.05)] == [0, 3, 1]
    assert "At 1 of 3 steps, the last being step 1" in cli("audit", "run", "--max-kl", 0.05)[1]
