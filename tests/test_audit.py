"""Findings on real log-probs with known faults put in, and on healthy data of several kinds."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from test_reading import draw_nothing

import approxkl as akl

REAL = akl.example_rollouts()
Q, P, MASK = REAL.logprob.astype(float), REAL.ref_logprob.astype(float), REAL.mask
FAULTS = {"padding", "placeholder", "misaligned", "negative-kl", "not-logprobs"}


def findings(*arrays, **others):
    return {one.code: one for one in akl.audit(akl.Rollouts(*arrays, **others)).findings}


def drawn(q, p, shape, rng=0, sampler=None):
    x = (sampler or q).sample(shape, rng=rng)
    return q.logprob(x), p.logprob(x)


def close_pair(scale, exponent=1.5):
    logits = -exponent * np.log(np.arange(1, 501))
    noise = np.random.default_rng(0).normal(0, scale, logits.size)
    return akl.Categorical(logits=logits), akl.Categorical(logits=logits + noise)


def test_json_holds_token_means_and_errors_by_prompt(cli):
    status, output, _ = cli("audit", "--example", "--json", "--strict")
    report, d = json.loads(output), (P - Q) * MASK
    assert (status, report["tokens"], report["sequences"]) == (0, MASK.sum(), len(MASK))
    for name, values in {"k1": -d, "k2": d * d / 2, "k3": np.expm1(d) - d}.items():
        mean = values.sum() / MASK.sum()
        residuals = (values - mean * MASK).reshape(32, -1).sum(axis=1)
        error = np.sqrt((residuals**2).sum() * 32 / 31) / MASK.sum()
        assert (report["estimates"][name]["value"], report["estimates"][name]["stderr"]) == approx(
            (mean, error)
        )
    assert not report["findings"] and report["estimates"]["k3"]["codes"] == ["heavy-tail"]
    assert (
        report["recommended"]["interval"][0]
        < report["exact"]["value"]
        < report["recommended"]["interval"][1]
    )


@pytest.mark.parametrize("rng", range(10))
def test_healthy_data_has_no_fault(rng):
    rows = np.random.default_rng(rng).choice(len(Q), 2 ** (rng % 8), replace=False)
    sure = [
        np.round(side, 1) for side in drawn(*close_pair(0.3, exponent=6), (64, 30), rng)
    ]  # mostly 0.0
    cases = {
        "real": (Q[rows], P[rows], MASK[rows]),
        "first step": (Q[rows], Q[rows], MASK[rows]),
        "tiny KL": drawn(*close_pair(0.01), (64, 50), rng),
        "sure tokens and no mask": sure,
        "densities": drawn(akl.Normal(0, 0.1), akl.Normal(0.05, 0.12), (32, 40), rng),
        "positive densities": drawn(akl.Normal(0, 1e-4), akl.Normal(1e-4, 1e-4), 2000, rng),
        "30-dimensional densities": drawn(
            *(akl.MultivariateNormal(np.full(30, m), np.eye(30) / 100) for m in (0, 0.01)),
            1000,
            rng,
        ),
        "far densities": drawn(akl.Normal(0, 0.01), akl.Normal(0, 1), 2000, rng),
    }
    assert {name: FAULTS & findings(*arrays).keys() for name, arrays in cases.items()} == {
        name: set() for name in cases
    }


@pytest.mark.parametrize("value", [1.0, 0.0, -1.0, np.nan, -1e10, -9999.0])
@pytest.mark.parametrize("side", [np.s_[:, :], np.s_[:, ::-1]], ids=["right", "left"])
def test_padding_is_found_and_left_out(value, side):
    rollouts = akl.Rollouts(*(np.where(MASK, values, value)[side] for values in (Q, P)))
    assert (rollouts.mask == MASK[side]).all()
    assert [one.code for one in akl.audit(rollouts).findings if one.is_fault] == ["padding"]


def test_an_unscored_token_does_not_hide_the_padding():
    policy = -np.random.default_rng(0).random((8, 12))
    sampler = policy - 0.01
    policy[:4, 8:] = sampler[:4, 8:] = -100
    sampler[5, 3] = np.nan
    np.savez("a.npz", logprob=policy, sampler_logprob=sampler)
    report = akl.audit(akl.read_rollouts("a.npz"))
    assert report.tokens == 8 * 12 - 4 * 4 - 1
    assert "padding" in [one.code for one in report.findings]


def test_a_sure_last_token_is_no_padding():
    assert "padding" not in findings(
        *(np.pad(side, ((0, 0), (0, 1))) for side in drawn(*close_pair(0.3), (20, 20)))
    )


@pytest.mark.parametrize(
    ("policy", "reference", "word"),
    [(np.s_[1:], np.s_[:-1], "later"), (np.s_[:-1], np.s_[1:], "earlier")],
)
def test_misalignment_is_found_in_its_direction(policy, reference, word):
    assert word in findings(Q[:, policy], P[:, reference], MASK[:, 1:])["misaligned"].message


def test_swapped_fields_and_forced_decoding_get_one_message_that_names_both():
    q, p = akl.Categorical([0.3, 0.3, 0.4]), akl.Categorical([0.45, 0.45, 0.1])
    forced = findings(*drawn(q, p, (20, 20), sampler=akl.Categorical([0.5, 0.5, 0])))["negative-kl"]
    assert "-0.405" in forced.message
    for message in (forced.message, findings(P, Q, MASK)["negative-kl"].message):
        assert "swapped" in message and "forced" in message


def test_a_saved_sampler_explains_a_negative_k1():
    q, p, sampler = (
        akl.Categorical(x) for x in ([0.8, 0.15, 0.05], [0.4, 0.3, 0.3], [0.3, 0.4, 0.3])
    )
    x = sampler.sample((200, 50), rng=0)
    assert "negative-kl" in findings(q.logprob(x), p.logprob(x))
    audit = akl.audit(akl.Rollouts(q.logprob(x), p.logprob(x), sampler_logprob=sampler.logprob(x)))
    weighted = q.probs / sampler.probs * (q.logprobs - p.logprobs)
    error = np.sqrt((sampler.probs @ weighted**2 - akl.kl(q, p) ** 2) / x.size)
    assert audit.recommended.value == approx(akl.kl(q, p), abs=5 * error)
    assert not any(one.is_fault for one in audit.findings)


@pytest.mark.parametrize(
    ("change", "look"),
    [
        (np.exp, "probabilities"),
        (np.negative, "losses"),
        (lambda side: side + np.random.default_rng(0).normal(18, 4, side.shape), "logits"),
        (
            lambda side: side + np.random.default_rng(int(-side.sum())).normal(5, 2, side.shape),
            "logits",
        ),
    ],
)
def test_values_that_are_no_logprobs(change, look):
    assert look in findings(change(Q), change(P), MASK)["not-logprobs"].message
    assert "not-logprobs" in findings(Q, change(P), MASK)


def test_a_spike_is_named_and_broad_drift_is_not_one():
    logprob, ref_logprob = np.full((100, 100), -21.0), np.full((100, 100), -20.95)
    assert "spike" not in findings(logprob, ref_logprob)
    ref_logprob[7, 3], text = -1, np.full((100, 100), "\x1b[2J")
    audit = akl.audit(akl.Rollouts(logprob, ref_logprob, text=text))
    [spike] = [one for one in audit.findings if one.code == "spike"]
    assert audit.estimates["k3"].value == approx(48_517, abs=1) and "0.00127" in spike.message
    assert [
        (t["sequence"], t["position"], t["logprob"], t["ref_logprob"]) for t in spike.tokens
    ] == [(7, 3, -21, -1)]
    assert "\x1b" not in str(audit) and "[2J" in str(audit)


@pytest.mark.parametrize(("side", "value"), [(0, -9999), (1, -1e10), (1, -np.inf), (0, 1)])
def test_a_sentinel_is_named_and_sets_off_no_fault(cli, side, value):
    arrays = [Q.copy(), P.copy()]
    arrays[side][5, 2] = value
    np.savez("a.npz", logprob=arrays[0], ref_logprob=arrays[1], mask=MASK)
    status, output, _ = cli("audit", "a.npz", "--json", "--strict")
    report = json.loads(output, parse_constant=pytest.fail)
    found = {finding["code"]: finding for finding in report["findings"]}
    assert status == 0 and found["sentinel"]["tokens"][0]["position"] == 2
    assert ("not-finite" in found) == (report["estimates"]["k3"]["value"] is None)


def test_truncated_sampling_moves_the_mean_of_r():
    q, p = close_pair(0.1)
    assert "ratio-mean" not in findings(*drawn(q, p, (64, 64)))
    assert (
        "truncation" in findings(*drawn(q.truncated(top_p=0.9), p, (64, 64)))["ratio-mean"].message
    )


@pytest.mark.parametrize(("dtype", "scale"), [(ml_dtypes.bfloat16, 0.003), (np.float16, 0.0005)])
def test_low_precision_is_named_only_where_it_matters(dtype, scale):
    sides = drawn(*close_pair(scale), (64, 64))
    assert "low-precision" not in findings(*sides)
    assert (
        np.dtype(dtype).name in findings(*(s.astype(dtype) for s in sides))["low-precision"].message
    )
    assert "low-precision" not in findings(Q.astype(dtype), P.astype(dtype), MASK)


def test_only_strict_turns_a_fault_into_status_1(cli):
    np.savez("a.npz", logprob=P, ref_logprob=Q, mask=MASK)
    assert [cli("audit", "a.npz", *flag)[0] for flag in ([], ["--strict"])] == [0, 1]


@pytest.mark.parametrize("layout", ["files", "folder", "column"])
def test_a_training_run_goes_in_numeric_order(cli, layout, monkeypatch):
    if layout != "column":  # all three have one figure
        draw_nothing(monkeypatch)
    steps = {100: (P, Q), 9: (Q, P), 10: (P, Q), 2: (Q, Q)}
    Path("run7").mkdir()
    records = []
    for step, (q, p) in steps.items():
        np.savez(f"run7/dump_{step}_v2.npz", logprob=q[:32], ref_logprob=p[:32], mask=MASK[:32])
        records += [
            {"step": step, "logprob": q[i][MASK[i]].tolist(), "ref_logprob": p[i][MASK[i]].tolist()}
            for i in range(32)
        ]
    shuffled = np.random.default_rng(0).permutation(records)
    Path("all.jsonl").write_text("\n".join(map(json.dumps, shuffled)))
    paths = {"files": sorted(Path("run7").iterdir()), "folder": ["run7"], "column": ["all.jsonl"]}[
        layout
    ]
    assert "[negative-kl, first at step 10]" in cli("audit", *paths, "--out", "out")[1]
    table, k1 = pd.read_csv("out/audit/table.csv"), (Q - P)[:32][MASK[:32]].mean()
    assert table["step"].tolist() == [2, 9, 10, 100]
    assert table["k1"].tolist() == approx([0, k1, -k1, -k1])
    assert Path("out/audit/steps.pdf").stat().st_size or layout != "column"


def test_out_writes_the_estimates_that_were_printed(cli):
    report = json.loads(cli("audit", "--example", "--json", "--out", "out")[1])
    table = pd.read_csv("out/audit/table.csv", index_col="estimator")
    assert table["value"]["k3"] == approx(report["estimates"]["k3"]["value"])
    assert table["reliable"]["k1"] and not table["reliable"]["k3"]


def test_recipes_show_what_each_framework_would_log(cli):
    np.savez("a.npz", logprob=Q, ref_logprob=P, mask=MASK)
    k3 = (np.expm1(P - Q) - (P - Q))[MASK]
    logged = {
        line.split()[0]: line.split()[2:]
        for line in cli("recipes", "a.npz")[1].splitlines()
        if "/" in line
    }
    assert float(logged["verl/low_var_kl"][0]) == approx(k3.clip(max=10).mean(), rel=1e-5)
    assert float(logged["verl/low_var_kl"][1][:-1]) == approx(100 * (k3 > 10).mean(), rel=0.05)
    assert float(logged["trl-ppo/k1"][0]) == approx((Q - P)[MASK].sum() / len(Q), rel=1e-5)
    Path("mine.toml").write_text('estimator = "K3"\nclamp = 10\n')
    output = cli("explain", "mine.toml", "a.npz")[1]
    assert logged["verl/low_var_kl"][0] in output and "descends KL(p‖q)" in output


def test_the_report_flags_an_estimate_whose_weights_have_a_heavy_tail(cli, monkeypatch):
    draw_nothing(monkeypatch)
    # The ratio of N(0, 1) to a narrower sampler has a Pareto tail of shape 1 − 0.4² = 0.84.
    x = akl.Normal(0, 0.4).sample(20_000, rng=0)
    logprob, sampler_logprob = akl.Normal(0, 1).logprob(x), akl.Normal(0, 0.4).logprob(x)
    np.savez("stale.npz", logprob=logprob, ref_logprob=logprob, sampler_logprob=sampler_logprob)
    status, printed = cli("audit", "stale.npz", "--out", "report")[:2]
    assert status == 0 and "the weights have a heavy tail" in printed
    table = pd.read_csv("report/audit/table.csv").set_index("estimator")
    assert table["reliable"].to_dict() == {"k1": True, "k2": True, "k3": True, "auto": False}


def test_two_files_of_one_step_are_told_apart_in_the_table(cli, monkeypatch):
    draw_nothing(monkeypatch)
    for seed in (1, 2):
        np.savez(
            f"step_1_seed{seed}.npz", logprob=Q[:16], ref_logprob=P[:16] / seed, mask=MASK[:16]
        )
    printed = cli("audit", ".", "--out", "out")[1]
    sources = pd.read_csv("out/audit/table.csv")["source"].tolist()
    assert sources == ["step_1_seed1.npz", "step_1_seed2.npz"] and f"  {sources[1]}  " in printed


@pytest.mark.parametrize("shift", [3, 8, 30])
def test_a_far_pair_has_no_finding_though_its_mean_of_r_is_low(shift):
    assert not findings(*drawn(akl.Normal(0, 1), akl.Normal(shift, 1), (64, 64)))


def test_a_long_run_shows_every_other_step_and_the_first_with_a_finding(cli):
    for step in range(22):
        q, p = (P, Q) if step == 7 else (Q, P)
        np.savez(f"step_{step}.npz", logprob=q[::8], ref_logprob=p[::8], mask=MASK[::8])
    title, *rest = cli("audit", ".")[1].splitlines()
    shown = [int(line.split()[0]) for line in rest if line[:1].isdigit()]
    assert shown == sorted([*range(0, 22, 2), 7, 21]) and "13 are shown" in title
