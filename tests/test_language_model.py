"""The `language-model` study's resampled batches."""

import math

import numpy as np
import pytest
from conftest import ROOT
from pytest import approx

import approxkl as akl

STUDY = {"kind": "language-model"}
OLD = ROOT / "tests/stored/language-model"


def part(study, batch):
    return study.table[study.table.batch == batch].set_index("estimator")


def test_an_unbiased_estimator_covers_in_batches_far_larger_than_the_file():
    mine = {
        "mine": lambda a, b: a - b,
        "shifted": lambda a, b: a - b + 0.1,
        "median": akl.per_batch(lambda a, b: np.median(a - b, axis=-1)),
    }
    study = akl.run_study(STUDY | {"sequences": 4096, "replicates": 100}, estimators=mine)
    table = part(study, "resampled")
    least = 0.95 - 4 * math.sqrt(0.95 * 0.05 / 100)
    assert table.coverage[["k1", "k3", "auto", "rao-blackwell", "mine"]].min() > least
    assert not table.coverage[["k2", "clamped k3", "shifted"]].any()
    assert table.rmse["median"] > 10 * table.rmse["k1"]
    # k3's tail is too heavy for the file. A user's estimator may have a bias that it cannot show.
    assert table.reliable["k1"] and not table.reliable[["k3", "mine"]].any()


@pytest.mark.parametrize("is_labelled", [True, False])
def test_prompts_are_drawn_first(tmp_path, is_labelled):
    # k1 is the exact KL here, and is the same throughout a prompt: 0 or 1.
    groups = np.arange(40).repeat(8)
    exact = np.tile(groups[:, None] % 2.0, 3)
    columns = {"logprob": -1 + 0 * exact, "ref_logprob": -1 - exact, "exact_kl": exact}
    np.savez(tmp_path / "mine.npz", **columns, **({"groups": groups} if is_labelled else {}))
    config = STUDY | {"file": tmp_path / "mine.npz", "sequences": 64, "replicates": 400}
    study = akl.run_study(config)
    k1 = part(study, "resampled").loc["k1"]
    assert k1.prompts == 8
    assert k1.rmse == approx(0.5 / math.sqrt(8), rel=4 / math.sqrt(2 * 400))
    assert "A batch is made of prompts" in study.figure("rmse").details
    assert "cannot show a tail that the file lacks" in study.figure("rmse").caption


def test_a_bias_is_known_only_as_well_as_the_file_knows_it(tmp_path):
    # k1 is 0 on half of the 32 prompts and 1 on the others, so its mean has the textbook's error.
    groups = np.arange(32).repeat(2)
    k1, error = np.tile(groups[:, None] % 2.0, 3), 0.5 / math.sqrt(32 - 1)
    columns = {"logprob": -1 + 0 * k1, "ref_logprob": -1 - k1, "exact_kl": 0.5 + 0 * k1}
    np.savez(tmp_path / "mine.npz", **columns, groups=groups)
    mine = {
        "shifted": lambda a, b: a - b + 5,
        "batched": akl.per_batch(lambda a, b: (a - b).mean(axis=-1)),
    }
    config = STUDY | {"file": tmp_path / "mine.npz", "sequences": 128, "replicates": 50}
    study = akl.run_study(config, estimators=mine)
    assert part(study, "whole file").bias_se[list(mine)].tolist() == approx([error, error])
    # The RMSE is all bias. The batches alone would give it a tenth of this error.
    assert part(study, "resampled").rmse_se["shifted"] == approx(error, rel=0.02)


def test_a_folder_from_before_that_says_how_it_was_resampled():
    assert "Sequences are drawn singly." in akl.read_study(OLD).figure("rmse").details


@pytest.mark.parametrize(
    ("figure", "where", "status"),
    [
        ("rmse", "sequences=4,16", 0),
        ("estimates", "sequences=4", 2),
        ("rmse", "batch=whole file", 2),
    ],
)
def test_either_part_of_the_table_may_be_chosen_alone(cli, figure, where, status):
    found, _, error = cli("figure", OLD, figure, "--where", where)
    assert found == status and ("it shows nothing" in error) == bool(status)
