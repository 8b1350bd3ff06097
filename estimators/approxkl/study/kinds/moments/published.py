"""`published`: a published table beside the measured and the exact values."""

import numpy as np
import pandas as pd

from approxkl.plot.charts import Panel, points
from approxkl.study.figures.measures import measure_of
from approxkl.study.figures.pivots import name_of
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.tables.numbers import Number, measurement, number, share
from approxkl.tables.sheets import Sheet

_SOURCES = ("published", "measured", "exact")


def show(results: Results) -> Presentation:
    results = results.largest
    rows = results.table.dropna(subset="published_std_over_kl")
    if rows.empty:
        return Presentation()
    sheets, panels, numbers = [], [], {}
    size = f"{rows['samples'].iloc[0] * rows['replicates'].iloc[0]:,} draws; seed {results.seed}."
    for column, what in (("bias", "bias"), ("std", "standard deviation of one draw")):
        lines, bars = [], []
        for row in rows.to_dict("records"):
            three = _three(row, column)
            lines.append(
                [row["setting"], number(row["true_kl"]).text, row["estimator"], *map(str, three)]
            )
            numbers[name_of(f"{column}-over-kl", row["key"], row["estimator"])] = three[-1]
            bars.append(
                points(
                    _SOURCES,
                    f"{row['estimator']}, {row['setting']}",
                    exact=[three[0], None, three[2]],
                    measured=[None, three[1], None],
                    error=[None, np.divide(row[f"{column}_se"], row["true_kl"]), None],
                    text=[
                        three[0].text,
                        three[1].text + "†" * (not row["reliable"]),
                        three[2].text,
                    ],
                ).astype(dict.fromkeys(("exact", "measured", "error"), float))
            )
        caption = f"The {what}, as a multiple of the KL. Measured on {size}"
        sheets.append(Sheet(caption, ["pair", "KL", "estimator", *_SOURCES], lines, 3))
        label, pairs = measure_of(column).words(True), rows["pair"].unique()
        panels.append(
            Panel(what, pd.concat(bars), "", label, pairs=pairs, kind="bars", yscale="linear")
        )
    off = (rows["published_std_over_kl"] * rows["true_kl"] / rows["exact_std"] - 1).abs().max()
    numbers["published-gap"] = share(off)
    finding = f"The published standard deviations are within {share(off)} of the exact ones."
    finding *= bool(off == off)
    chart = results.chart(
        "published",
        "Bias and standard deviation, as multiples of the true KL.",
        panels,
        *["† marks an error that cannot be trusted."] * (not rows["reliable"].all()),
        point=finding,
        sample=f"A measured value has ± one standard error, from {size}",
    )
    return Presentation([chart], [finding], sheets, numbers=numbers)


def _three(row: dict[str, float], column: str) -> tuple[Number, Number, Number]:
    kl = np.float64(row["true_kl"])  # so that dividing by 0 does not raise
    exact = row[f"exact_{column}"] / kl
    return (
        number(row[f"published_{column}_over_kl"], 6),
        measurement(row[column] / kl, row[f"{column}_se"] / kl),
        number(0.0 if abs(exact) < 1e-9 else exact, 5),
    )
