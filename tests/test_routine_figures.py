"""Declared views, on a table that has nothing but its pairs and one column of its own."""

from dataclasses import replace

import pandas as pd
import pytest

from approxkl.plot.captions import caption_of
from approxkl.study.figures.results import SUBSET, Results
from approxkl.study.figures.routine import ColumnFigure, WholeTable
from approxkl.study.grids import Axis, Grid

GAP = ColumnFigure("gap", "The gap.", "gap")
SHIFT = Axis("shift", "shift", [1, 2, 3], is_by_kl=True)


def bare(pairs=("a",), **columns):
    rows = [{"pair": pair, "shift": x, "gap": 10.0 * x} for pair in pairs for x in SHIFT.values]
    grids = [Grid(pair, [SHIFT]) for pair in pairs]
    return Results.of(pd.DataFrame(rows).assign(**columns), grids, {}, 7)


def at_two_sizes():
    table = pd.concat([bare(samples=n, gap=1 / n).printed for n in (10, 1000)], ignore_index=True)
    return Results.of(table, [Grid("a", [SHIFT])], {}, 7)


def panels(figure, results):
    [chart] = figure(results).charts
    return chart.panels


def test_one_column_is_enough_for_a_figure_and_a_table():
    [chart] = GAP(bare()).charts
    [panel] = chart.panels
    assert (panel.title, panel.xlabel, panel.ylabel) == ("a", "shift", "gap")
    assert panel.data[["x", "measured"]].to_numpy().tolist() == [[1, 10], [2, 20], [3, 30]]
    assert caption_of(chart).startswith("The gap. Points are measured.")
    [sheet] = WholeTable("Gaps")(bare()).sheets
    assert (sheet.caption, sheet.header) == ("Gaps: a, seed 7.", ["shift", "gap"])
    assert sheet.rows == [["1", "10"], ["2", "20"], ["3", "30"]]


def test_a_table_without_pairs_is_one_sheet():
    results = Results.of(pd.DataFrame({"gap": [5.0], "step": [1]}), [], {}, 7)
    [sheet] = WholeTable("Gaps", ["step"])(results).sheets
    assert (sheet.caption, sheet.rows) == ("Gaps, seed 7.", [["1", "5"]])


def test_a_relative_figure_divides_the_value_its_error_and_the_exact_one():
    results = bare(true_kl=[2.0, 4.0, 10.0], gap_se=1.0, exact_gap=20.0)
    [panel] = panels(replace(GAP, relative=True), results)
    assert panel.data[["x", "measured", "error", "exact"]].to_numpy().tolist() == [
        [2, 5, 0.5, 10],
        [4, 5, 0.25, 5],
        [10, 3, 0.1, 2],
    ]


def test_batch_sizes_are_cut_to_the_largest_or_put_on_x_or_made_series():
    results = at_two_sizes()
    assert panels(GAP, results)[0].data["measured"].tolist() == [0.001] * 3
    along = panels(replace(GAP, x="samples"), results)
    assert [panel.title for panel in along] == [f"a, shift = {x}" for x in SHIFT.values]
    assert along[0].data["x"].tolist() == [10, 1000]
    [both] = panels(replace(GAP, series="samples"), results)
    assert set(both.data["series"]) == {"10 draws", "1,000 draws"}


def test_a_caption_speaks_of_the_drawn_rows_and_a_finding_of_all():
    figure = replace(GAP, finding=lambda part: f"{part.table['pair'].nunique()} pairs.")
    shown = figure(bare("abcdefgh"))
    assert shown.findings == ["8 pairs."] and shown.charts[0].point == "6 pairs."
    assert SUBSET in shown.charts[0].notes


@pytest.mark.parametrize(
    ("keys", "column"),
    [
        ({"column": "gapp"}, "gapp"),
        ({"relative": True}, "true_kl"),
        ({"x": "samples"}, "samples"),
        ({"series": "method"}, "method"),
    ],
)
def test_a_missing_column_is_named(keys, column):
    with pytest.raises(ValueError, match=f"the figure 'gap' needs the column '{column}'"):
        replace(GAP, **keys)(bare())
