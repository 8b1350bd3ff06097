"""Measure `auto`'s interval on the whole grid, and sum up each half of it.

An argument names a folder for the study's tables and figures.
"""

import sys
from pathlib import Path

import approxkl as akl
from approxkl.study.config import load
from approxkl.study.figures.results import Results
from approxkl.study.kinds.intervals import summary, with_ratios
from approxkl.tables.sheets import to_markdown

config = Path(__file__).with_suffix(".toml")
study = load(config)
table = akl.run_study(config, out=next(iter(sys.argv[1:]), None)).table
table = with_ratios(Results.of(table, study.grids, {}, study.seed).table)

# A pair without a sweep has one value, which is kept for reporting.
points = table.groupby("pair")["point"]
is_tuning = ((table["point"] - points.transform("min")) % 2 == 0) & (
    points.transform("nunique") > 1
)
for name, half in (("For tuning", table[is_tuning]), ("For reporting", table[~is_tuning])):
    print(f"{name}: {half['point'].nunique()} pairs. {to_markdown(summary(half, study.seed))}")

mine = table[(table["estimator"] == "auto") & (table["samples"] == 1024)]
worst = mine[mine["pair"].isin(["mean shift", "scale"])].nlargest(1, "rmse_ratio").iloc[0]
print(
    "On all Gaussian shifts and scales at 1,024 draws, the RMSE is at most "
    f"{worst['rmse_ratio']:.2f} times the better of k1's and k3's ({worst['setting']})."
)
