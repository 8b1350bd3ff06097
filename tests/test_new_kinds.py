"""A new kind of study: its author's slips are named, and its side tables follow a user's choice."""

import pandas as pd
import pytest
from conftest import snapshot

import approxkl as akl
from approxkl.plot.charts import Panel, points
from approxkl.simulation.jobs import Job
from approxkl.study.config import KINDS
from approxkl.study.figures.results import Presentation
from approxkl.study.figures.routine import ColumnFigure
from approxkl.study.kind import PairStudy

PAIR = {"q": {"family": "normal"}, "p": {"family": "normal", "mean": 1}}
CONFIG = {"kind": "mine", "estimators": ["k1", {"name": "capped", "cap": [2, 4]}], "pairs": [PAIR]}


def side_view(results):
    rows = results.side("table-side")
    panel = Panel("", points(rows["estimator"], 1, exact=rows["y"]), "x", "y")
    return Presentation([results.chart("side", "A side table.", [panel])])


class Mine(PairStudy):
    def jobs(self, lineup):
        rows = [one.columns | {"y": 1.0} for one in lineup.estimators.values()]
        return (Job.of(lambda: rows, point.columns) for _, point in self.points())

    def side_tables(self, results, lineup):
        rows = [one.columns | {"y": 2.0} for one in lineup.estimators.values()]
        return {"table-side": pd.DataFrame(rows)}

    def views(self, results):
        return [side_view]


def test_a_side_table_has_titles_and_loses_what_is_not_chosen(monkeypatch, tmp_path):
    monkeypatch.setitem(KINDS, "mine", Mine)
    akl.run_study(CONFIG, out=tmp_path)
    drawn = pd.read_csv(tmp_path / "study/side.csv")["series"].tolist()
    assert drawn == ["k1", "capped (cap = 2)", "capped (cap = 4)"]
    akl.read_study(tmp_path / "study").figure("side", estimators=["capped"], out="figs")
    assert pd.read_csv("figs/side.csv")["series"].tolist() == drawn[1:]


@pytest.mark.parametrize(
    ("hook", "returned", "words"),
    [
        ("side_tables", {"table": pd.DataFrame({"y": [1]})}, "like 'table-curves', not 'table'"),
        ("views", [ColumnFigure("table", "A column.", "y")], "would overwrite table.csv"),
        ("jobs", [], "gave no rows"),
        ("jobs", [Job.of(lambda: [{"y": 1}])], "point.columns"),
        ("jobs", [Job.of(lambda: None)], "must return a list of rows"),
    ],
)
def test_a_slip_is_named_and_nothing_is_written(monkeypatch, tmp_path, hook, returned, words):
    monkeypatch.setitem(KINDS, "mine", Mine)
    monkeypatch.setattr(Mine, hook, lambda *_: returned)
    with pytest.raises(ValueError, match=words):
        akl.run_study(CONFIG, out=tmp_path)
    assert snapshot(tmp_path) == {}


def test_a_missing_hook_is_named_before_any_work(monkeypatch):
    class Unfinished(PairStudy):
        def jobs(self, lineup):
            pytest.fail("it began")

    monkeypatch.setitem(KINDS, "mine", Unfinished)
    with pytest.raises(TypeError, match="views"):
        akl.run_study(CONFIG)


def test_an_estimator_cannot_take_the_label_of_a_kinds_own_row():
    config = {"kind": "control-variate", "pairs": [PAIR]}
    for label in ("best λ", "λ = 0.5"):
        with pytest.raises(ValueError, match="built-in"):
            akl.run_study(config, estimators={label: akl.k1})


def test_a_function_from_python_is_never_resumed_since_its_closure_may_differ(tmp_path):
    def interrupted(logprob, ref_logprob):
        if logprob.size == 501:
            raise KeyboardInterrupt
        return logprob - ref_logprob

    config = {"samples": [500, 501], "pairs": [PAIR]}
    with pytest.raises(KeyboardInterrupt):
        akl.run_study(config, estimators=[interrupted], out=tmp_path, workers=1)
    assert not list(tmp_path.glob(".approxkl/*.npz"))
