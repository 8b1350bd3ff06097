"""Each bundled study's answer and advice, claim by claim, against its committed table.

A claim is checked only if the prose still makes it, so neither can change without the other.
"""

import functools
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, SMALL
from pytest import approx

import approxkl as akl
from approxkl.study.bundle import bundled


@functools.cache
def stored(name):
    return akl.read_study(ROOT / "results" / name)


def claims(name, *phrases):
    """Return the table, once sure that the study says all this."""
    manifest = json.loads((ROOT / "results" / name / "manifest.json").read_bytes())
    said = [manifest["answer"], *manifest["figures"].values()]
    said += [" ".join(row.values()) for row in manifest.get("advice", ())]
    assert [phrase for phrase in phrases if phrase not in " ".join(said)] == []
    return stored(name).table


def wide(table, column, *keys):
    """Return a column for each estimator, by pair, KL and any further keys."""
    pivot = table.pivot(index=["pair", "true_kl", *keys], columns="estimator", values=column)
    return pivot.reset_index()


def every(holds):
    return len(holds) > 0 and bool(np.all(holds))


@pytest.mark.parametrize("name", bundled())
def test_every_study_has_an_answer_a_headline_and_its_claims_tested(name):
    folder, study = ROOT / "results" / name, stored(name)
    [answer] = study.findings
    assert answer == json.loads((folder / "manifest.json").read_bytes())["answer"]
    assert len(answer.split()) < 80 and not re.search(r"[{}]|NaN|\b[qp]\.[a-z]", answer)
    assert len((folder / "headline.md").read_text("utf-8").splitlines()) <= 32
    assert f"test_{name.replace('-', '_')}" in globals()


def test_schulman():
    table = claims("schulman", "Yes.", "within 0.29%", "of 20 times", "only 1.42", "to 2 and 1.7")
    exact = table["exact_std"] / table["true_kl"]
    assert (table["published_std_over_kl"] / exact - 1).abs().max() == approx(0.0029, abs=5e-5)
    assert exact[[0, 2, 3, 5]].tolist() == approx([20, 1.42, 2, 1.7], abs=0.005)


def test_gaussian():
    table = claims(
        "gaussian", "Only while they are close.", "above a KL of 0.628", "at 0.041",
        "from 0.0966 on", "Both stay unbiased", "up to 19 times",
    )  # fmt: skip
    std = wide(table, "exact_std")
    for pair, crossing in (("mean shift", 0.628), ("wider p", 0.041), ("narrower p", np.inf)):
        mine = std[std.pair == pair]
        assert every((mine.k3 > mine.k1) == (mine.true_kl > crossing))
    assert every(np.isinf(std.k3) == ((std.pair == "wider p") & (std.true_kl > 0.0966)))
    assert every((std.k3 < std.k1)[std.true_kl < 0.041])
    bias = wide(table, "exact_bias")
    assert bias[["k1", "k3"]].abs().max(axis=None) < 1e-9
    assert round((1 + bias.k2 / bias.true_kl).max()) == 19


def test_categorical():
    table = claims(
        "categorical", "The size hardly matters", "between 1.55 and 1.77", "under 2.7%",
        "is 450 nats, and yet the measured one is 0",
    )  # fmt: skip
    k3 = table[table.estimator == "k3"]
    assert every((k3.exact_std / k3.true_kl)[k3["q.size"] >= 16].between(1.545, 1.775))
    std = wide(table[table.pair == "rare token"], "exact_std", "q.prob")
    assert every((std.k3 > std.k1) == (std["q.prob"] < 0.027))
    [row] = k3[k3["q.prob"] == 5e-8].itertuples()
    assert round(row.exact_std, -1) == 450 and row.std == 0


def test_sign():
    table = claims("sign", "k3 never is", "49.6% of draws", "from 2% to 98%", "negative 37% of")
    assert not table[table.estimator == "k3"].negative_fraction.any()
    k1 = table[table.estimator == "k1"]
    close = k1[k1.pair == "two close policies"]
    assert sorted(set(close.exact_negative_fraction.round(9))) == sorted(set(close["q.prob"]))
    assert close.true_kl.max() < 0.002
    [row] = k1[(k1["p.mean"] == 0.02) & (k1.samples == 1024)].itertuples()
    assert (row.exact_negative_fraction, row.exact_negative_batches) == approx(
        (0.496, 0.374), abs=1e-3
    )


def test_convergence():
    table = claims(
        "convergence", "Only while q and p are close.", "200 draws, and k1 needs 160,000",
        "45 draws for k1 and 40,000 for k3", "k2 never wins alone",
    )  # fmt: skip
    needs = wide(table[table.samples == 1024], "exact_draws_needed")
    assert every((needs.k3 < needs.k1) == (needs.true_kl < 0.9))
    ends = needs[needs.pair == "mean shift"].iloc[[0, -1]][["k1", "k3"]].to_numpy().ravel()
    assert ends == approx([160_000, 200, 45, 40_000], rel=0.01)
    rmse = wide(table, "exact_rmse", "samples")
    assert every(1.05 * rmse.k2 > rmse[["k1", "k3"]].min(axis=1))


def test_control_variate():
    table = claims(
        "control-variate", "Only while", "0.995 at", "0.58 at", "0.001 at", "at most 1.6 times"
    )
    best = table[table.estimator == "best λ"]
    assert every(best.groupby("pair").coefficient.is_monotonic_decreasing)
    shift = best[best["p.mean"].isin([0.1, 1, 3])]
    assert shift.true_kl.tolist() == approx([0.005, 0.5, 4.5])
    assert shift.coefficient.tolist() == approx([0.995, 0.582, 0.001], abs=5e-4)
    cost = wide(table, "rmse").fitted / wide(table, "exact_rmse")["best λ"]
    assert round(cost.max(), 1) == 1.6


def test_precision():
    table = claims(
        "precision", "No, in none of the four types.", "expm1(d) − d it is never negative",
        "also keeps its mean", "no formula restores", "approxkl's k3 computes in float32",
    )  # fmt: skip
    own = table[table.inputs == "log-ratio"]
    worst = own.groupby(["estimator", "type"]).negative_fraction.max()
    assert len(worst["(exp(d) - d) - 1"]) == 4 and every(worst["(exp(d) - d) - 1"] > 0)
    assert not worst["expm1(d) - d"].any()
    assert own[own.estimator == "(exp(d) - d) - 1"]["mean"].min() < 0
    k3 = own[own.estimator == "k3"]
    assert every(k3.rounding_error.abs() <= 1e-5 * k3["mean"])
    kept = table.query("inputs == 'log-probs' and type == 'bfloat16' and `p.scale` == 1e-3")
    assert every(kept.rounding_error.abs() > kept.true_kl / 2)


def test_clipping():
    table = claims(
        "clipping", "costs almost nothing", "not save float16", "0.29 where the KL is 0.64"
    )
    clipped = table[table.estimator == "d ±50"]
    assert set(clipped.type[clipped.overflow_fraction > 0]) == {"float16"}
    assert np.log(np.finfo(np.float16).max.item()) == approx(11.09, abs=0.005)
    usual = clipped.query("pair != 'stale token' and true_kl < 20 and not `q.prob` < 1e-20")
    assert every(usual.exact_bias.abs() < 1e-6 * usual.true_kl)
    row = table.query(
        "pair == 'rare token' and `q.prob` == 0.01 and estimator == 'result 10'"
    ).iloc[0]
    assert (row.true_kl + row.exact_bias, row.true_kl) == approx((0.29, 0.64), abs=0.005)


def test_support():
    table = claims(
        "support", "No.", "is 0.14, and k3 converges to 0.045", "k1 stays right", "both are wrong"
    )
    cut = table[table.pair.isin(["top-k", "top-p"])]
    assert cut[cut.estimator == "k1"].exact_bias.abs().max() < 1e-12
    [row] = cut.query("estimator == 'k3' and `q.top_p` == 0.9").itertuples()
    assert (row.true_kl, row.exact_mean) == approx((0.143, 0.045), abs=5e-4)
    assert row.exact_bias == approx(-row.mass_outside)
    altered = table.query("`sampler.top_p` < 0.95 or abs(`sampler.temperature` - 1) > 0.1")
    assert every(altered.exact_bias.abs() > 0.01 * altered.true_kl)


def test_direction():
    table = claims(
        "direction", "estimates KL(policy‖reference)", "0.794 and KL(p‖q) is 1.03", "give neither"
    )
    moved = table[table.pair == "70% to 10%"]
    assert moved.exact_mean.tolist() == approx([0.794, 0.794], abs=5e-4)
    assert moved.swapped_kl.tolist() == approx([1.033, 1.033], abs=5e-4)
    from_p = table.query("pair == 'two actions, drawn from p' and `q.prob` == 0.1")
    assert from_p.exact_mean.tolist() == approx([-1.03, 2.97], abs=0.005)


def test_auto():
    table = claims(
        "auto",
        "Yes, unless a token",
        "lowest coverage is 94%",
        "can miss every time",
        "3 blind",
        "k1's and k3's fail in many more",
        "even in blind cells",
    )
    seen, numbers = table[~table.blind], stored("auto").numbers
    mine, k1 = (seen[seen.estimator == name].reset_index() for name in ("auto", "k1"))
    assert round(mine.coverage.min(), 2) == 0.94 and numbers["cells"] == len(mine)
    assert seen[seen.estimator == "k3"].coverage.min() == 0
    assert every((seen.coverage < 0.9).groupby(seen.estimator).sum()[["k1", "k3"]] > 6)
    assert table[table.blind & (table.estimator == "auto")].silent_misses.max() < 0.05
    assert (
        numbers["width"] == approx((mine.width / k1.width).median(), abs=0.01)
        and numbers["width"] < 1
    )
    rmse = seen.pivot(
        index=[*seen.columns[: list(seen).index("estimator")], "samples"],
        columns="estimator",
        values="rmse",
    )
    cost = rmse.auto / rmse[["k1", "k3"]].min(axis=1)
    assert cost.median() == approx(1, abs=0.05) and numbers["rmse-worst"] == approx(
        cost[cost < 1e6].max()
    )
    assert (table.blind & (table.estimator == "auto")).sum() == 3
    assert set(mine.pair[mine.width > 3 * k1.width]) == {"rare token, p likes", "real next tokens"}


def test_language_model():
    table = claims(
        "language-model",
        "k1 comes closest",
        "0.863 nats",
        "about twice",
        "loses a fifth",
        "under half of k3's",
    )
    whole = table[table.batch == "whole file"].set_index("estimator")
    share = whole["mean"] / whole.true_kl
    assert whole.true_kl.k1 == approx(0.863, abs=5e-4) and round(share.k2) == 2
    assert round(5 * share["clamped k3"]) == 4 and abs(whole.bias.k3) < 2 * whole.bias_se.k3
    rmse = table.query("batch == 'resampled'").pivot(
        index="sequences", columns="estimator", values="rmse"
    )
    assert every(rmse.k1 < rmse[["k2", "k3", "clamped k3"]].min(axis=1))
    assert every(rmse[["k1", "auto"]].max(axis=1) < rmse.k3 / 2)


def test_gradients():
    table = claims(
        "gradients",
        "Not GRPO's plain k3.",
        "up to 56°",
        "are right on-policy",
        "only a penalty that is weighted",
    )
    fresh = table[table.staleness == 0].groupby("penalty")
    right = fresh.relative_bias.max() < 1e-8
    assert every(right[["k2 as a loss", "k1 in the reward", "k3 as a loss × ratio"]])
    assert round(fresh.angle.max()["k3 as a loss"]) == 56
    stale = table[(table.staleness > 0) & (table.relative_bias < 1e-8)]
    assert every(stale.weight != "none")
    assert (
        "trl-grpo/k3-ratio" in set(stale.penalty) and not stale.penalty.str.contains("unit").any()
    )


def test_sequences():
    table = claims(
        "sequences",
        "Token by token.",
        "of 20 times",
        "only 0.64 times",
        "−0.09 where a token's KL is 0.037",
    )
    std = wide(table[table["q.max_length"] > 1], "exact_std", "q.max_length")
    assert every(std["token-k3"] < std.k3)
    [row] = std.query("pair == 'near' and `q.max_length` == 256").to_dict("records")
    assert (row["k3"] / row["true_kl"], row["token-k3"] / row["true_kl"]) == approx(
        (20, 0.64), rel=0.03
    )
    assert stored("sequences").numbers["token-kl"] == approx(
        0.1 * np.log(0.5) + 0.9 * np.log(9 / 8)
    )


def test_grpo():
    table = claims(
        "grpo",
        "Nearly, and only with k1 in the reward.",
        "end near it while",
        "Clipping alone lets the KL drift",
        "k3 as a loss strays the furthest",
    )
    [chart] = [chart for chart in stored("grpo")._shown.charts if chart.name == "frontier"]
    gaps = chart.panels[1].data.groupby("series").measured.max()
    assert gaps.drop(["no penalty", "k1-loss"]).idxmax() == "k3-loss"
    final = table[table.batches == 800].assign(ratio=lambda rows: rows.kl / rows.optimal_kl)
    factor = np.fmax(final.ratio, 1 / final.ratio).groupby([final.normalise, final.penalty]).max()
    # Its factor is about 2, with an error of a tenth of that, and the others' are over 15.
    assert set(factor[True].index[factor[True] < 5]) == {"k1-reward"}
    assert set(factor[False].index[factor[False] < 1.25]) == {
        "k1-reward",
        "k2-loss",
        "k3-loss",
        "k3-ratio",
    }
    numbers = stored("grpo").numbers
    assert numbers["loss-normalised"] == factor[True][["k2-loss", "k3-loss", "k3-ratio"]].max() > 10
    assert [numbers["drift-centred"], numbers["drift-normalised"]] == final[
        final.penalty == "none"
    ].kl.tolist()


def test_families():
    table = claims(
        "families",
        "for every family but one",
        "0.179 for Beta",
        "0.349 for counts",
        "1.38 for Laplace",
        "infinite at any KL",
    )
    std = wide(table, "exact_std", "df")
    nearest = std.loc[std.groupby("pair").true_kl.idxmin()]
    assert nearest.pair[nearest.k3 > nearest.k1].tolist() == ["Gaussian against t"]
    assert every(np.isinf(std.k3[std.pair == "Gaussian against t"]))
    for pair, crossing in {"Beta": 0.179, "Poisson counts": 0.349, "Laplace shift": 1.38}.items():
        mine = std[std.pair == pair]
        assert every((mine.k3 > mine.k1) == (mine.true_kl > crossing))


def test_scoreboard():
    table = claims(
        "scoreboard",
        "No, but auto is never far off.",
        "at most 2.1 times",
        "reaches 36 times",
        "can be infinite",
    )
    error = table.assign(error=table.exact_rmse.fillna(table.rmse)).pivot(
        index=["pair", "samples"], columns="estimator", values="error"
    )
    worst = error.div(error.min(axis=1), axis=0).max()
    assert (worst["auto"], worst["k1"]) == approx((2.1, 36), rel=0.03) and worst["k3"] == np.inf
    assert worst.idxmin() == "auto" and worst.min() > 1.05


def test_real_models():
    table = claims(
        "real-models", "at every distance", "130 to 2,100 tokens", "k3 wins up to a KL of 0.02",
        "k1 from 0.08 on", "k1 can need 740,000 tokens, and k3 3.3×10⁹", "up to 4,500",
        "auto is the safest",
        "wins or ties on every pair", "needs 770 tokens, and k1 needs 120,000",
    )  # fmt: skip
    needs = wide(table, "exact_draws_needed").set_index("pair")
    assert every(needs.drop(columns="true_kl").idxmin(axis=1) == "top-k/auto")
    assert every((needs.k3 < needs.k1) == (needs.true_kl < 0.02))
    assert needs.true_kl[needs.true_kl > 0.02].min() == approx(0.08, abs=0.005)
    q, p = akl.real_pair("smollm2/int8")
    again = [akl.samples_needed(q, p, name, relative_error=0.1) for name in ("k1", "k3")]
    assert needs.loc["smollm2/int8", ["k1", "k3"]].tolist() == again
    assert set(table.query("estimator == 'top-k/auto'").verdict) == {"win", "tie"}
    plain = table[table.reads == "token"]
    error = wide(plain.assign(error=plain.exact_rmse.fillna(plain.rmse)), "error").iloc[:, 2:]
    assert error.div(error.min(axis=1), axis=0).max().idxmin() == "auto"


def test_top_k():
    table = claims(
        "top-k", "Every one is biased", "usually the truest", "52% to 86%", "2.6° off", "64° off",
        "86% of KL(q‖p) from the student's top 20, and 27%", "tokens that both list show least",
        "truest with the student's head, in either direction",
    )  # fmt: skip
    assert every(abs(table.exact_share - 1) > 0.001)
    angles = wide(table, "exact_angle", "direction", "head", "head_size").iloc[:, 5:]
    assert (angles.idxmin(axis=1) == "top-k/bucket").mean() > 0.75
    bucket = table.query("estimator == 'top-k/bucket'")
    first = bucket[
        (bucket.head_size == 20) & (bucket["head"] == bucket.direction.str[3])
    ].exact_share
    assert (first.min(), first.max()) == approx((0.52, 0.86), abs=0.005)
    far = bucket.query("pair == 'gpt2/student'")
    share, angle = (
        far.pivot(index=["direction", "head_size"], columns="head", values=column)
        for column in ("exact_share", "exact_angle")
    )
    assert every((share.q > share.p) & (share.p >= share.both)) and every(
        angle.idxmin(axis=1) == "q"
    )


def test_the_report_opens_with_definitions_a_figure_and_advice():
    opening, _, rest = (ROOT / "results/README.md").read_text("utf-8").partition("\n## ")
    assert "(r − 1) − log r" in opening and "real-models/distance.png" in opening
    assert 4 < opening.count("\n| ") < 12
    for target in re.findall(r"\]\(([^)]+)\)", opening + rest):
        assert (
            f'id="{target[1:]}"' in rest
            if target[0] == "#"
            else (ROOT / "results" / target).exists()
        )
    assert all(f"{name}/config.toml" in rest for name in bundled())


@pytest.mark.parametrize("name", bundled())
def test_a_copy_of_a_study_has_all_but_its_prose(cli, name):
    assert cli("new", "mine", "--like", name)[0] == 0
    original = tomllib.loads(bundled()[name].read_text("utf-8"))
    assert (
        original.pop("report") and tomllib.loads(Path("mine.toml").read_text("utf-8")) == original
    )


REPORT = {
    "answer": "Yes. It is {far},\nor {seen}.",
    "numbers": {
        "far": {
            "of": "exact_std",
            "per": "true_kl",
            "where": {"p.mean": 1, "pair": "shift", "estimator": "k1"},
        },
        "seen": {"of": "std", "where": {"estimator": "k1"}, "take": "max"},
    },
    "figures": {"spread": {"point": "Look at {far}.", "pairs": "shift"}},
}  # fmt: skip


def test_prose_is_filled_in():
    study = akl.run_study(tomllib.loads(SMALL) | {"report": REPORT})
    [row] = study.table.query("`p.mean` == 1 and estimator == 'k1'").itertuples()
    assert study.findings == [f"Yes. It is 2, or {row.std:.4f} ± {row.std_se:.4f}."]
    assert study.figures["spread"].caption.startswith("Look at 2. ")
    assert not study.figure("spread", estimators="k1").caption.startswith("Look")


PAPER = """
estimators = "k1"
samples = 100
figures = "spread"
pairs = [{ q = { family = "normal" }, p = { family = "normal", mean = 1 } }]

[report]
answer = "Ours has {ours} of noise, and theirs {theirs}."
figures.spread.point = "See {ours}."
headline = { caption = "My table.", of = "std" }
numbers.ours = { of = "exact_std", where = { estimator = "mine" } }
numbers.theirs = { of = "exact_std" }  # of the one estimator that this config lists
"""


def test_a_users_prose_stands_beside_added_estimators(cli):
    Path("paper.toml").write_text(PAPER)
    Path("mine.py").write_text("def mine(a, b): return 3 * (a - b)")
    answer = "Ours has 3 of noise, and theirs 1."
    status, printed, _ = cli("run", "paper.toml", "--estimator", "mine=mine.py:mine")
    assert status == 0 and answer in printed and "My table." in printed
    assert answer in Path("results/README.md").read_text("utf-8")
    study = akl.read_study("results/paper")
    assert study.findings == [answer] and study.headline[0].startswith("My table.")
    assert cli("figure", "results/paper", "spread")[1].startswith("See 3. ")


def test_a_bundled_studys_prose_is_set_aside_beside_added_estimators(tmp_path):
    ran = akl.run_study(bundled()["direction"], estimators="capped", out=tmp_path)
    for study in (ran, akl.read_study(tmp_path / "direction")):
        assert study.findings[1].startswith("The two directions differ most")
        assert not study.figures["directions"].caption.startswith("On q's draws")
        assert study.numbers["own"] == approx(0.794, abs=5e-4)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"answer": "{fat}"}, "report.answer: unknown number 'fat'"),
        ({"numbers": {"x": {"of": "std"}}}, "report.numbers.x: 9 values match"),
        ({"numbers": {"x": {"of": "std", "where": {"p.mean": 3}}}}, "no row has p.mean = 3"),
        ({"numbers": {"X y": {"of": "std"}}}, "a to z"),
        ({"leading": "bias"}, "unknown figure 'bias'"),
        (
            {"headline": {"caption": "", "of": "std", "rows": "pair"}},
            "several rows fall in one cell",
        ),
    ],
)
def test_bad_prose_is_named(keys, words):
    with pytest.raises(ValueError, match=words):
        akl.run_study(tomllib.loads(SMALL) | {"report": REPORT | keys})
