"""Faults put into healthy data are named; and the sampler's gap and the exact KL are reported."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, exact_upper_end
from pytest import approx

import approxkl as akl

CASES = runpy.run_path(str(ROOT / "benchmarks/faults.py"))
toy, real = CASES["toy"], CASES["real"]


def audited(arrays):
    return akl.audit(akl.Rollouts(**arrays))


def codes(audit):
    return [one.code for one in audit.findings]


def test_under_one_in_fifty_healthy_batches_has_a_finding_and_none_a_fault():
    rng = np.random.default_rng(0)
    found = [audited(make(rng)).findings for make in CASES["HEALTHY"].values() for _ in range(20)]
    assert np.mean([bool(batch) for batch in found]) < 0.02
    assert [one for batch in found for one in batch if one.is_fault] == []


def test_a_sampler_with_top_p_is_a_finding_but_no_fault():
    rng = np.random.default_rng(0)
    for _ in range(5):
        found = audited(toy(rng, top_p=0.8, peak=6)).findings
        assert [(one.code, one.is_fault) for one in found] == [("weight-mean", False)]


@pytest.mark.parametrize("name", CASES["FAULTS"])
def test_a_fault_is_named_and_fails_strict(cli, name):
    (field, spoil, code), rng = CASES["FAULTS"][name], np.random.default_rng(0)
    for arrays in (toy(rng), real(rng, 64))[: 1 if field == "sampler_logprob" else 2]:
        np.savez("a.npz", **arrays | {field: spoil(arrays[field], rng)})
        status, output, _ = cli("audit", "a.npz", "--strict", "--json")
        report = json.loads(output)
        assert status == 1 and code in [one["code"] for one in report["findings"]]
        if field == "sampler_logprob":  # the headline is that of a file without it
            plain = akl.estimate(arrays["logprob"], arrays["ref_logprob"])
            assert report["recommended"]["interval"] == approx(plain.interval)
            assert not report["gap"]["estimate"]["reliable"]
        elif code == "misaligned":
            assert not report["recommended"]["reliable"]


@pytest.mark.parametrize("value", [0, -1, 1, -1e10])
def test_a_placeholder_is_left_out_of_the_headline_and_blamed_on_nothing_else(value):
    arrays = toy(np.random.default_rng(0), engine=0)
    del arrays["sampler_logprob"]
    rest = arrays["mask"] & (np.arange(64) // 16 != 1)
    found = audited(arrays | {"logprob": np.where(rest, arrays["logprob"], value)})
    clean = akl.estimate(arrays["logprob"], arrays["ref_logprob"], mask=rest)
    assert found.recommended.interval == approx(clean.interval)
    overflows = ["not-finite"] * (value == -1e10)  # as the trainer's own k3 would
    assert codes(found) == ["placeholder", *codes(audited(arrays | {"mask": rest})), *overflows]


def test_two_swapped_rows_among_many_are_found():
    arrays = toy(np.random.default_rng(0))
    arrays["ref_logprob"][[3, 40]] = arrays["ref_logprob"][[40, 3]]
    assert "another order" in audited(arrays).findings[0].message


def stale(shape=(200, 50)):
    q, p, sampler = map(akl.Categorical, ([0.8, 0.15, 0.05], [0.4, 0.3, 0.3], [0.6, 0.25, 0.15]))
    x = sampler.sample(shape, rng=0)
    sides = {"logprob": q, "ref_logprob": p, "sampler_logprob": sampler}
    return q, sampler, {name: side.logprob(x) for name, side in sides.items()}


def test_the_gap_has_an_interval_a_mean_weight_and_an_effective_size():
    q, sampler, arrays = stale()
    arrays["sampler_logprob"][:, 0] = np.nan  # as vLLM gives for a token that it could not score
    found, size = audited(arrays), 200 * 49
    gap, weights = found.gap, np.exp(arrays["logprob"] - arrays["sampler_logprob"])[:, 1:]
    error = akl.exact_moments(sampler, q, "k3").std / size**0.5
    assert gap.k3.value == approx(akl.kl(sampler, q), abs=4 * error)
    assert (
        gap.estimate.reliable and gap.estimate.interval[0] < gap.k3.value < gap.estimate.interval[1]
    )
    assert (gap.tokens, gap.mean_weight) == approx((size, weights.mean()))
    assert gap.effective_sample_size == approx(weights.sum() ** 2 / (weights**2).sum())
    assert "KL(sampler‖trainer) is" in str(found) and "200 counted tokens" in found.notes[0]


def test_the_gap_needs_no_reference(cli):
    arrays = stale()[2]
    np.savez(
        "a.npz", prev_logprobs=arrays["logprob"], generation_logprobs=arrays["sampler_logprob"]
    )
    report = json.loads(cli("audit", "a.npz", "--json")[1])
    assert report["gap"]["k3"]["value"] == approx(audited(arrays).gap.k3.value)
    assert "there is no reference" in report["notes"][0]
    printed = cli("audit", "a.npz")[1]
    assert printed.count("95% interval") == 1 and "KL(sampler‖trainer) is" in printed
    np.savez("b.npz", **np.load("a.npz"))
    assert cli("audit", "a.npz", "b.npz")[1].count("95% interval") == 1
    assert "lacks the reference" in cli("explain", "nemo-rl", "a.npz")[1]


def test_a_sampler_scored_before_its_temperature_does_not_move_the_headline():
    base = akl.Categorical([0.6, 0.25, 0.15])
    q, p = base.tempered(0.5), akl.Categorical([0.4, 0.3, 0.3])
    x = q.sample((100, 50), rng=0)
    found = akl.audit(akl.Rollouts(q.logprob(x), p.logprob(x), sampler_logprob=base.logprob(x)))
    assert found.recommended == akl.estimate(q.logprob(x), p.logprob(x))
    assert codes(found) == ["weight-mean"]


def test_the_exact_kl_leads_and_fixed_text_is_said_to_disagree_with_it():
    healthy, fixed = (toy(np.random.default_rng(0), engine=noise) for noise in (0, 2))
    del healthy["sampler_logprob"], fixed["sampler_logprob"]
    found = audited(healthy)
    rows = healthy["exact_kl"].mean(axis=1)
    reach = 1.998341 * rows.std(ddof=1) / 8  # Student's t with 63 degrees of freedom
    assert found.exact_interval == approx((rows.mean() - reach, exact_upper_end(rows, np.ones(64))))
    assert str(found).split("\n\n")[1].startswith("By the saved exact KL")
    assert "exact-mismatch" not in codes(found)
    found = audited(fixed)
    excess = found.estimates["k3"].value / found.exact[0] - 1
    assert f"{excess:.0%} high" in found.findings[0].message and not found.recommended.reliable


def test_an_exact_kl_may_be_that_of_the_updated_policy(cli):
    arrays = toy(np.random.default_rng(0), engine=0.5)
    names = {"sampler_logprob": "old_log_probs", "logprob": "log_probs"}
    np.savez("a.npz", **{names.get(name, name): values for name, values in arrays.items()})
    assert "exact-mismatch" not in cli("audit", "a.npz")[1]
    arrays["logprob"] = arrays.pop("sampler_logprob")
    assert "exact-mismatch" in codes(audited(arrays))


def test_a_run_shows_the_exact_value_and_counts_each_finding(cli):
    rng = np.random.default_rng(0)
    steps = [toy(rng, noise=0.1 * step) for step in (1, 2, 3)]
    for step, arrays in enumerate(steps):
        np.savez(
            f"step_{step}.npz", **arrays | ({"sampler_logprob": 0 * arrays["mask"]} if step else {})
        )
    printed = cli("audit", ".", "--out", "out")[1]
    assert "[placeholder, first at step 1] At 2 of 3 steps." in printed
    table, drawn = (pd.read_csv(f"out/audit/{name}.csv") for name in ("table", "steps"))
    exact = [arrays["exact_kl"].mean() for arrays in steps]
    assert table["exact"].tolist() == approx(exact) == drawn["exact"].dropna().tolist()
    assert drawn["high"][:3].tolist() == approx(table["high"].tolist())
    assert table["gap_reliable"].tolist() == [True, False, False]
