"""A comparison is a win, a loss, a tie or undecided, in findings, bold type and counts alike."""

import math

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from pytest import approx

import approxkl as akl

Q, P = akl.Normal(0, 1), akl.Normal(1, 1)  # k1 is then N(0.5, 1)


def bold(table, value="rmse", rows="true_kl"):
    """Return the estimators that the one row of a LaTeX table has in bold."""
    lines = akl.latex_table(table, value, rows, best="min").splitlines()
    head, row = (line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line)
    return [name for name, cell in zip(head, row, strict=True) if "bfseries" in cell]


@pytest.mark.parametrize(
    ("values", "errors", "best"),
    [
        ([1, 1.04], [0, 0], ["a", "b"]),
        ([1, 1.06], [0, 0], ["a"]),
        ([1, 1.02], [0.01, 0.01], ["a", "b"]),
        ([1, 1.2], [0, 0.09], ["a"]),
        ([1, 1.2], [0, 0.11], []),
        ([1, 1], [0.1, 0.1], []),  # equal figures are no tie until they are shown to be
        ([1, math.inf], [0.1, math.nan], ["a"]),
        ([1e-17, 0, 1], [0, 0, 0], ["a", "b"]),
    ],
)
def test_bold_is_for_what_is_shown(values, errors, best):
    names = list("abc"[: len(values)])
    table = pd.DataFrame({"pair": "x", "estimator": names, "std": values, "std_se": errors})
    assert bold(table, "std", "pair") == best
    assert ("undecided" in akl.latex_table(table, "std", best="min")) == (not best)


@pytest.mark.parametrize(("replicates", "best"), [(4, []), (5, ["a"])])
def test_few_batches_must_clear_students_t(replicates, best):
    # The gap is 3.13 errors. Student's 97.5% point is 3.18 with 4 batches, and 2.78 with 5.
    table = pd.DataFrame({"estimator": ["a", "b"], "rmse": [1, 1.2], "rmse_se": [0, 0.07]})
    assert bold(table.assign(true_kl=1, replicates=replicates)) == best


def scaled(factor):
    """Its error is `factor` times k1's in every batch, and it has no exact moments."""
    return akl.per_batch(lambda a, b: 0.5 + factor * ((a - b).mean(axis=-1) - 0.5))


@akl.per_batch
def mirrored(a, b):
    """Its RMSE is k1's, but its error is independent of k1's."""
    k1 = a - b
    return 0.5 + (k1[..., ::2] - k1[..., 1::2]).mean(axis=-1) / 2


@pytest.mark.parametrize(
    ("mine", "verb", "best", "lowest"),
    [
        (scaled(0.9), "beats", ["mine"], "mine has the lowest RMSE."),
        (scaled(1.03), "ties with", ["k1", "mine"], "k1 and mine tie for the lowest RMSE."),
        (scaled(1.1), "loses to", ["k1"], "k1 has the lowest RMSE."),
        (mirrored, "is undecided against", [], "Which of k1 and mine has the lowest RMSE is undec"),
    ],
)
def test_findings_bold_and_counts_agree_by_the_paired_error(mine, verb, best, lowest):
    # Each RMSE is known only to 7%, so nothing but the paired error can decide the first three.
    config = {"estimators": "k1", "samples": 16, "replicates": 100, "pairs": {"q": Q, "p": P}}
    config["figures"] = ["rmse", "mse-ratio", "scoreboard"]
    study = akl.run_study(config, estimators={"mine": mine})
    assert study.findings[0].startswith(lowest) and f"mine {verb} k1" in study.findings[1]
    assert bold(study.table) == best
    assert study.headline[0].splitlines()[-1].count("*") == len(best)
    assert [name for name in ("k1", "mine") if study.numbers[f"wins/16/{name}"]] == best
    assert study.numbers["undecided/16"] == (not best)


def test_the_paired_error_is_the_exact_one():
    # Two independent normal errors of one size: the log of each RMSE has a variance of 1/2n.
    count, estimators = 20_000, {"k1": "k1", "mine": mirrored}
    table = akl.simulate(Q, P, samples=4, replicates=count, estimators=estimators, rng=0)
    [error] = (table.rmse_over_best_se / table.rmse_over_best).loc[lambda one: one > 0]
    # That error is the root of a mean of (z² − w²)², whose mean is 4 and whose variance is 128.
    assert error == approx(count**-0.5, rel=4 * math.sqrt(128 / count) / 4 / 2)


def test_tables_from_two_runs_are_not_taken_for_paired():
    runs = [
        akl.simulate(Q, P, samples=4, replicates=50, estimators={name: one}, rng=0)
        for name, one in (("k1", "k1"), ("mine", mirrored))
    ]
    assert bold(pd.concat(runs)) == []


def test_a_residue_of_rounding_is_0():
    # With two outcomes, k3's error is a fixed multiple of k1's; and with one, there is none.
    q, p = akl.Categorical([0.7, 0.3]), akl.Categorical([0.85, 0.15])
    table = akl.simulate(q, p, samples=4, replicates=50, baseline="k3", rng=0).set_index(
        "estimator"
    )
    assert table.mse_ratio_se.k1 == table.exact_bias.k1 == table.exact_bias.k3 == 0
    assert table.exact_bias.k2 == approx(
        q.probs @ np.log(p.probs / q.probs) ** 2 / 2 - akl.kl(q, p)
    )
    for chance in np.linspace(0.1, 0.9, 9):
        q, p = akl.Categorical([1, 0]), akl.Categorical([chance, 1 - chance])
        k1 = akl.simulate(q, p, samples=1000, replicates=9, baseline="k3", rng=0).iloc[0]
        assert not k1[["bias", "std", "rmse", "rmse_se", "mse_ratio", "mse_ratio_se"]].any()


def test_digits_do_not_decide_where_a_long_table_is_cut(tmp_path):
    def labels(shift):
        pair = {"q": Q, "p": akl.Normal(shift, 1)}
        config = {"samples": 10, "replicates": 9, "figures": "tangent", "pairs": pair}
        akl.run_study(config, out=tmp_path)
        return (tmp_path / "study/table.tex").read_text("utf-8").count(r"\label")

    assert labels(1e-7) == labels(1) > 1


def test_a_ratio_to_an_unreliable_baseline_has_no_error():
    # k3's standard deviation is 90 here, and so few draws show far less.
    options = {"samples": 10, "replicates": 100, "estimators": ["k1", "k3"], "rng": 0}
    table = akl.simulate(Q, akl.Normal(3, 1), baseline="k3", **options)
    assert table.reliable.tolist() == [True, False] and table.mse_ratio_se.isna().all()
    assert akl.latex_table(table, "mse_ratio", "true_kl").count("dag") == 3  # two cells and a note
    assert akl.simulate(Q, akl.Normal(3, 1), baseline="k1", **options).mse_ratio_se[1] > 0


def test_an_added_estimator_is_also_set_against_k3_alone():
    """Half of k3's control variate is noisier than k3 near p, and has half its spread far away."""

    def half(logprob, ref_logprob):
        return akl.control_variate(logprob, ref_logprob, coefficient=0.5)

    pairs = [{"name": str(s), "q": akl.Normal(0, 1), "p": akl.Normal(s, 1)} for s in (0.1, 3)]
    config = {"pairs": pairs, "estimators": ["k1", "k3"], "figures": "scoreboard", "samples": 16}
    said = " ".join(akl.run_study(config | {"replicates": 400}, estimators=[half]).findings)
    assert "the others, half wins on 0, ties on 0, loses on 2 and is undecided on 0." in said
    assert "Against k3 alone, it wins on 1, ties on 0, loses on 1 and is undecided on 0." in said


def test_the_scoreboard_gives_each_row_a_verdict_that_its_figure_shows():
    def twin(logprob, ref_logprob):
        return akl.k3(logprob, ref_logprob)

    @akl.per_batch
    def shaky(logprob, ref_logprob):
        return akl.k3(logprob, ref_logprob).mean(axis=-1) * 1.02

    shifts = {"near": 0.1, "far": 3}
    pairs = [{"name": n, "q": akl.Normal(0, 1), "p": akl.Normal(s, 1)} for n, s in shifts.items()]
    config = {"pairs": pairs, "estimators": ["k1", "k3"], "figures": "scoreboard", "samples": 16}
    study = akl.run_study(config | {"replicates": 400}, estimators=[twin])
    assert study.table["verdict"].tolist() == ["loss", "tie", "tie", "win", "loss", "loss"]
    assert "twin wins on 0, ties on 1, loses on 1 and is undecided on 0" in " ".join(study.findings)
    assert study.numbers["verdicts/16/k1/win"] == 1 and "undecided" in study.headline[0]
    study = akl.run_study(config | {"replicates": 4}, estimators=[shaky])
    assert study.table["verdict"][2] == "undecided"
    assert study.numbers["verdicts/16/shaky/undecided"] >= 1


def test_on_the_scoreboard_figures_that_read_alike_have_one_verdict():
    drawn = pd.read_csv(ROOT / "results/scoreboard/scoreboard.csv").dropna(subset="reliable")
    drawn = drawn.assign(value=drawn["exact"].fillna(drawn["measured"])).dropna(subset="value")
    drawn = drawn[drawn["reliable"]].assign(digits=drawn["text"].str.strip("≈?"))
    assert drawn["y"].nunique() == 25
    assert (drawn.groupby(["y", "digits"])["is_marked"].nunique() == 1).all()
    bounds = drawn.groupby(["y", "is_marked"])["value"].agg(["min", "max"]).unstack().dropna()
    assert (bounds["max", True] < bounds["min", False]).all()
