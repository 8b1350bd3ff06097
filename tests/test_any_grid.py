"""Grids, families in configs, and estimators' parameters in every kind of study."""

import hashlib
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, SMALL, holes_in
from pytest import approx
from scipy import special, stats

import approxkl as akl
from approxkl.study import checkpoint, provenance
from approxkl.study.config import load
from approxkl.study.figures.results import Results
from approxkl.study.grids import Grid
from approxkl.study.kinds.moments.scoreboard import scored
from approxkl.study.pairs import RESULT_COLUMNS, PairConfig

NORMAL = {"family": "normal"}
TOKENS = {
    "q": {"family": "categorical", "probs": [0.9, 0.1]},
    "p": {"family": "bernoulli", "prob": 0.2},
}


def run(pair, **keys):
    return akl.run_study({"samples": 10, "figures": "bias", "pairs": pair} | keys)


def test_a_list_of_sweeps_runs_the_product():
    sweep = [
        {"parameter": "p.mean", "values": [0.5, 1, 2], "label": "shift"},
        {"parameter": "p.std", "values": [1, 2]},
        {"parameter": "q.mean", "values": [0, -1]},
    ]
    result = run(
        {"name": "g", "q": NORMAL, "p": NORMAL, "sweep": sweep}, figures=["spread", "map", "values"]
    )
    table = result.table
    assert (
        len(table.drop_duplicates(["p.mean", "p.std", "q.mean", "estimator"])) == len(table) == 36
    )
    gap, std = table["p.mean"] - table["q.mean"], table["p.std"]
    assert table.true_kl.tolist() == approx(list(np.log(std) + (1 + gap**2) / (2 * std**2) - 0.5))
    panels = result.figures["spread"].axes
    assert [ax.get_xlabel() for ax in panels] == ["", "", "shift", "shift"]
    assert panels[1].get_title() == "(b) g, σ = 1, μ = −1"
    # k3 overtakes k1 where exp(s²) − 1 = 2s², at a shift of 1.121.
    assert "q's mean at 0 where shift is above 1.12" in result.findings[0]
    first, _, _, below, *_ = result.figures["map"].axes
    assert below.get_xlabel() == "shift" and first.get_ylabel().split()[-1] == "σ"
    expected = np.array([2 / s for s in (0.5, 1, 2)]) / math.sqrt(10)  # k1's RMSE / KL
    assert first.collections[0].get_array()[0].tolist() == approx(expected)
    alone = run({"q": NORMAL, "p": NORMAL | {"mean": 2, "std": 2}}).table
    assert (
        alone["mean"].tolist()
        == table.query("`p.mean` == `p.std` == 2 and `q.mean` == 0")["mean"].tolist()
    )


@pytest.mark.parametrize("key", ["std", "mean"])
def test_a_bare_key_keeps_its_values_beside_the_result_of_that_name(key):
    p = NORMAL | {"mean": 1, "std": 1.2}
    result = run({"q": NORMAL, "p": p, "sweep": {"parameter": key, "values": [0.5, 1, 2]}})
    assert result.table[f"sweep.{key}"].unique().tolist() == [0.5, 1, 2]
    assert result.table[key].nunique() == 9 and "at 0.5" in result.findings[0]


def test_every_one_word_column_of_a_pair_study_is_reserved():
    for path in ROOT.glob("results/*/table.csv"):
        config = json.loads(path.with_name("manifest.json").read_bytes())["config"]
        words = {name for name in pd.read_csv(path, nrows=0) if name.isalpha()}
        swept = {axis.column for grid in load(config).grids for axis in grid.axes}
        assert "pairs" not in config or words - swept <= RESULT_COLUMNS


def test_scipy_and_mixture_families():
    poisson = {"family": "scipy", "name": "poisson", "parameters": {"mu": 3}}
    sweep = {"parameter": "q.parameters.mu", "values": [1, 5]}
    table = run({"q": poisson, "p": poisson, "sweep": sweep}, estimators="k1").table
    assert table.true_kl.tolist() == approx([m * math.log(m / 3) + 3 - m for m in (1, 5)])
    apart = {"family": "mixture", "components": [NORMAL, NORMAL | {"mean": 100}], "weights": [1, 1]}
    sweep = [
        {"parameter": "q.weights.1", "values": 3},
        {"parameter": "p.components.1.mean", "values": 101},
    ]
    row = run({"q": apart, "p": apart, "sweep": sweep}, estimators="k1", samples=10_000).table.iloc[
        0
    ]
    assert row.true_kl == approx(special.rel_entr([0.25, 0.75], 0.5).sum() + 0.75 / 2)
    assert abs(row.bias) < 4 * row.exact_std / 100
    diagonal = {"family": "multivariate-normal", "std": [1, 2]}
    assert run({"q": diagonal, "p": diagonal | {"mean": [1, 2]}}).table.true_kl[0] == approx(1)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"p": {"family": "scipy", "name": "describe"}}, "not a distribution"),
        ({"p": {"family": "scipy", "name": "t"}}, "t needs df"),
        ({"p": {"family": "scipy", "name": "t", "parameters": {"dof": 1}}}, "did you mean 'df'"),
        ({"p": {"family": "scipy", "name": "t", "parameters": {"df": -1}}}, "ranges"),
        ({"p": {"family": "mixture", "components": [NORMAL, TOKENS["q"]]}}, "all discrete or none"),
        ({"p": {"family": "mixture", "components": [NORMAL], "weights": [1, 1]}}, "one weight"),
        ({"p": {"family": "categorical", "logits": "absent.npy"}}, "absent.npy cannot be read"),
        (
            {"sweep": [{"parameter": "mean", "values": 1}, {"parameter": "p.mean", "values": 2}]},
            "twice",
        ),
        ({"sweep": [{"parameter": k, "linspace": [1, 2, 1000]} for k in ("mean", "std")]}, "limit"),
        ({"sweep": {"parameter": "p.mean", "values": 1}, "true_kl": 1}, "true_kl"),
    ],
)
def test_bad_pairs(keys, words):
    with pytest.raises(ValueError, match=words):
        run({"q": NORMAL, "p": NORMAL} | keys)


@pytest.mark.parametrize(
    ("p", "swept", "words"),
    [
        (NORMAL | {"std": 2}, "p.mean", "N(μ, 2²), as μ varies"),
        (
            {"family": "multivariate-normal", "correlation": 0.3},
            "dimension",
            "a Gaussian in d dimensions with mean 0, standard deviation 1 and correlation 0.3, "
            "as d varies",
        ),
        ({"family": "categorical", "logits": "a.npy"}, None, "categorical with logits from a.npy"),
        ({"family": "bernoulli"}, "prob", "Bernoulli(θ), as θ varies"),
        ({"family": "dirichlet", "size": 9}, None, "one Dirichlet(1) draw on 9 tokens"),
        (
            {"family": "next-token", "model": "policy"},
            None,
            "SmolLM2-135M-Instruct at recorded position 0",
        ),
        (
            {"family": "markov", "size": 3, "max_length": 4},
            None,
            "a random Markov chain on 3 tokens that stops with chance 0.05, cut at 4 tokens",
        ),
        ({"family": "perturbed", "scale": 1}, None, "q with N(0, 1) noise on its logits"),
        ({"family": "tempered", "top_k": 3}, None, "q cut to its 3 likeliest tokens"),
        (
            {"family": "tempered", "temperature": 2, "of": {"family": "zipf", "size": 50}},
            None,
            "Zipf(1) on 50 tokens, at temperature 2",
        ),
        ({"family": "scipy", "name": "gamma"}, "a", "SciPy's gamma(a), as a varies"),
        (
            {"family": "mixture", "components": ["q", akl.Normal(0, 1)]},
            None,
            "a mixture of q and a Normal given from Python with equal weights",
        ),
        ({"family": "someone's own", "rate": 2}, None, "someone's own(rate = 2)"),
    ],
)
def test_each_family_words_itself(p, swept, words):
    sweep = {"parameter": swept, "values": [2, 3]} if swept else None
    pair = PairConfig.read({"q": NORMAL, "p": p, "sweep": sweep})
    assert pair.description == f"q is N(0, 1), and p is {words}"


def test_a_map_needs_two_parameters():
    with pytest.raises(ValueError, match="two parameters"):
        run(TOKENS, figures="map")
    pair = TOKENS | {"sweep": {"parameter": "p.prob", "values": [0.1, 0.2]}}
    result = run(pair, figures="map", estimators=["k3", {"name": "capped", "cap": [2, 4]}])
    assert result.figures["map"].axes[0].get_ylabel() == "capped's cap"


def checkpoint_of(config, out):
    study = load(config)
    lineup = study.lineup()
    return checkpoint.path_for(out, study, lineup, provenance.described(study, lineup))


FROM_FILES = """
samples = 10
figures = "bias"
[[pairs]]
q = { family = "categorical", logits = "data/policy.npy" }
p = { family = "tempered", of = { family = "categorical", probs = "data/reference.npy" } }
"""


def test_npy_files_are_found_beside_the_config_and_hashed(tmp_path):
    (tmp_path / "data").mkdir()
    config, policy = tmp_path / "mine.toml", tmp_path / "data/policy.npy"
    config.write_text(FROM_FILES)
    np.save(tmp_path / "data/reference.npy", [0.5, 0.5])
    checkpoints = set()
    for logits in (np.array([0, -3.4e38], np.float32), np.array([[[3, -np.inf]]], ">f2")):
        np.save(policy, logits)
        assert akl.run_study(config, out=tmp_path / "out").table.true_kl[0] == approx(math.log(2))
        inputs = json.loads((tmp_path / "out/mine/manifest.json").read_bytes())["inputs"]
        assert inputs["data/policy.npy"] == hashlib.sha256(policy.read_bytes()).hexdigest()
        checkpoints.add(checkpoint_of(config, tmp_path / "out"))
    assert len(checkpoints) == 2 and len(inputs) == 2
    for save, words in [
        (lambda: np.save(policy, np.array([{}, {}])), "numbers"),
        (lambda: np.save(policy, np.zeros((2, 2))), "shape"),
        (lambda: np.save(policy, np.zeros(2_000_000, np.int8)), "limit"),
        (lambda: policy.write_bytes(policy.read_bytes()[:200]), "whole .npy"),
        (lambda: policy.write_text("0, 1"), "whole .npy"),
    ]:
        save()
        with pytest.raises(ValueError, match=words):
            akl.run_study(config)


def test_a_python_config_takes_arrays_and_objects(tmp_path):
    sweep = {"parameter": "p.temperature", "values": np.array([1.0, 2.0])}
    pairs = [
        {"q": stats.expon(), "p": stats.expon(scale=2)},
        {"q": akl.Categorical([0.9, 0.1]), "p": {"family": "tempered"}, "sweep": sweep},
        {"q": {"family": "categorical", "logits": np.zeros(2, np.float32)}, "p": stats.poisson(1)},
        {"q": stats.dirichlet([2, 2, 2]), "p": stats.dirichlet([2, 2, 2]), "true_kl": 0},
    ]
    config = {"samples": np.int64(10), "estimators": "k1", "figures": "bias", "pairs": pairs}
    expected = [
        math.log(2) - 0.5,
        0,
        special.rel_entr([0.9, 0.1], [0.75, 0.25]).sum(),
        1 - math.log(2),
        0,
    ]
    assert akl.run_study(config, out=tmp_path).table.true_kl.tolist() == approx(expected)
    assert checkpoint_of(config, tmp_path) is None


def test_every_figure_copes_with_an_unknown_truth(tmp_path):
    pair = {"q": stats.dirichlet([2, 2, 2]), "p": stats.dirichlet([2, 3, 2])}
    figures = [
        "bias",
        "spread",
        "sign",
        "values",
        "rmse",
        "coverage",
        "best",
        "scoreboard",
        "draws-needed",
        "mean",
        "directions",
        "mse-ratio",
    ]
    for keys in ({"figures": figures}, {"kind": "control-variate"}):
        config = {"samples": 10, "replicates": 3, "pairs": pair} | keys
        with pytest.warns(UserWarning, match="unknown"):
            result = akl.run_study(config, vary={"capped.cap": [2, 3]}, out=tmp_path)
        assert not holes_in(result)


def test_memory_is_flat_in_the_grid():
    def peak(count):
        sweep = {"parameter": "p.scale", "linspace": [0.1, 1, count]}
        pair = {
            "q": {"family": "zipf", "size": 100_000},
            "p": {"family": "perturbed", "scale": 1},
            "sweep": sweep,
        }
        tracemalloc.start()
        akl.run_study({"samples": 10, "figures": "bias", "pairs": pair}, workers=1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(40) < peak(4) + 8 * 100_000 * 4  # each value once held two arrays of its own


def cap(logprob, ref_logprob, c):
    return np.minimum(np.exp(ref_logprob - logprob), c) - 1 - (ref_logprob - logprob)


KINDS = {
    "moments": ({"pairs": TOKENS, "samples": 50, "replicates": 4, "figures": "bias"}, "rmse"),
    "control-variate": ({"pairs": TOKENS, "samples": 50, "replicates": 4}, "rmse"),
    "arithmetic": (
        {"pairs": TOKENS, "samples": 50, "formulas": {"name": "f"}, "types": "float64"},
        "bias",
    ),
    "gradients": ({"pairs": TOKENS}, "relative_bias"),
    "language-model": ({"sequences": 4, "replicates": 3}, "rmse"),
    "grpo": (
        {"batches": 3, "betas": 0.5, "learning_rate": 3, "penalties": ["none", "k3-loss"]},
        "kl",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_sweeps_a_function_and_a_built_in_alike(kind, tmp_path):
    keys, column = KINDS[kind]
    config = keys | {"kind": kind, "estimators": [{"name": "capped", "cap": [1.1, 4]}]}
    mine = {"cap": cap, "batched": akl.per_batch(lambda a, b: (a - b).mean(axis=-1))}
    result = akl.run_study(config, estimators=mine, vary={"cap.c": [1.1, 4]})
    table = result.table.dropna(subset=column)
    ours, theirs = (table[table[name].notna()] for name in ("capped.cap", "cap.c"))
    assert ours["capped.cap"].tolist() == theirs["cap.c"].tolist() and ours[column].nunique() > 1
    if kind != "grpo":  # there each penalty has its own draws
        assert theirs[column].tolist() == approx(ours[column].tolist(), abs=1e-8)
    result.figure("vary-cap-c", out=tmp_path)
    drawn = pd.read_csv(tmp_path / "vary-cap-c.csv")
    assert (
        set(drawn.x) == {1.1, 4}
        and set(drawn.x_label) == {"cap's c"}
        and drawn.series.nunique() > 1
    )
    is_left_out = any(text.startswith("Left out: batched") for text in result.findings)
    assert is_left_out == (kind in ("arithmetic", "gradients", "grpo"))


def test_a_function_trains_as_its_built_in_twin_does_and_may_diverge():
    config = {
        "kind": "grpo",
        "batches": 300,
        "betas": 0.5,
        "normalise": False,
        "penalties": "k2-loss",
    }
    mine = {"half": lambda a, b: (a - b) ** 2 / 2, "wild": lambda a, b: -np.exp(9 * (a - b) ** 2)}
    result = akl.run_study(config, estimators=mine)
    rows = result.table.set_index("penalty")
    twin, built_in = rows.loc["half-loss"], rows.loc["k2-loss"]
    assert abs(twin.kl - built_in.kl) < 4 * math.hypot(twin.kl_se, built_in.kl_se)
    assert "diverged" in result.findings[0] and "wild-loss" in result.findings[0]


def test_vary_on_the_command_line(cli):
    Path("a.toml").write_text(SMALL)
    Path("mine.py").write_text("def times(a, b, by=1):\n    return by * (a - b)\n")
    mine = "--estimator", "scaled=mine.py:times", "--estimator", "verl/low_var_kl"
    assert cli("run", "a.toml", *mine, "--vary", "scaled.by=1,2.5")[0] == 0
    table = pd.read_csv("results/a/table.csv").query("`p.mean` == 1")
    assert table.dropna(subset="scaled.by").exact_std.tolist() == approx([1, 2.5])
    assert "verl/low_var_kl" in set(table.estimator)
    for spec, words in {
        "k3.cap=1": "takes none",
        "cap.c=1": "no estimator",
        "capped.cap=a": "2,4,8",
        "capped.cap=2,2": "once",
    }.items():
        status, _, error = cli("run", "a.toml", "--vary", spec)
        assert status == 2 and words in error


def test_a_users_label_cannot_be_that_of_a_built_in():
    config = {"samples": 10, "estimators": "capped", "figures": "bias", "pairs": TOKENS}
    with pytest.raises(ValueError, match="built-in"):
        akl.run_study(config, estimators={"capped": akl.k1})


def test_the_scoreboard_shows_ties_and_ranks_only_what_it_can_trust():
    nan = math.nan
    rows = {
        "lowest": (1.0, 9, 9, False),
        "within 5%": (1.04, 9, 9, True),
        "beyond 5%": (1.06, 9, 9, True),
        "shown to be within 5%": (nan, 1.02, 0.01, True),
        "beyond its error": (nan, 1.15, 0.05, True),
        "unreliable": (nan, 0.1, 0.001, False),
        "shaky": (nan, 0.1, 0.05, True),
        "infinite": (math.inf, 0.1, 0.001, False),
    }
    table = pd.DataFrame(rows.values(), columns=["exact_rmse", "rmse", "rmse_se", "reliable"])
    table = table.assign(estimator=list(rows), pair="a", samples=4, true_kl=0.5)
    ranked = scored(Results.of(table, [Grid("a")], {}, 0).table)
    texts = (ranked["text"] + np.where(ranked["is_best"], "*", "")).tolist()
    assert texts == ["2*", "2.08*", "2.12", "≈2.04*", "≈2.3", "≈0.2†", "≈0.2†", "∞"]


def test_findings_cover_facets_that_are_not_drawn():
    stds = [0.5, 3, 0.6, *np.linspace(0.7, 1.1, 9)]
    sweep = [{"parameter": "p.mean", "values": [0.1, 0.2]}, {"parameter": "p.std", "values": stds}]
    result = run(
        {"name": "g", "q": NORMAL, "p": NORMAL, "sweep": sweep}, figures=["spread", "best"]
    )
    assert len(result.figures["spread"].axes) == 6
    assert "Only some rows" in result.figures["spread"].caption
    assert "deviation at 3" not in result.figures["spread"].caption
    assert (
        "infinite on “g” with p's standard deviation at 3" in result.findings[0]
        and "Of 24" in result.findings[-1]
    )


def test_a_kl_that_falls_and_rises_is_not_put_on_x():
    sweep = {"parameter": "p.std", "values": [0.5, 0.8, 1.2, 2], "axis": "kl"}
    result = run({"name": "g", "q": NORMAL, "p": NORMAL, "sweep": sweep}, figures="spread")
    assert "infinite on “g” where p's standard deviation is above 1.41" in result.findings[0]


def test_a_parameters_figure_hides_no_infinity_and_crowns_no_tie():
    pair = {"name": "g", "q": NORMAL, "p": NORMAL | {"std": 2}}
    result = run(pair, estimators=["k3", {"name": "capped", "cap": [2, 4]}], replicates=5)
    assert result.figures["vary-capped-cap"].axes[0].get_title().endswith("∞ for k3")
    idle = run(TOKENS, estimators={"name": "capped", "cap": [20, 40]})
    assert not any("changes the RMSE" in finding for finding in idle.findings)
    batched = akl.per_batch(lambda a, b, by: by * (a - b).mean(axis=-1))
    result = akl.run_study(
        {"samples": 5, "pairs": TOKENS}, estimators={"f": batched}, vary={"f.by": [1, 2]}
    )
    assert "vary-f-by" not in result.figures and "replicates" in result.findings[-1]
