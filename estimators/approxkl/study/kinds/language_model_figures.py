"""The figures and findings of a `language-model` study."""

import pandas as pd

from approxkl._core.text import listed
from approxkl.plot.charts import Panel, points
from approxkl.study.figures.measures import measured
from approxkl.study.figures.parameters import along_parameters
from approxkl.study.figures.pivots import name_of, unused
from approxkl.study.figures.ranking import by_rmse, standings
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.tables.numbers import Number, measurement, number
from approxkl.tables.sheets import Sheet

EXACT = "rao-blackwell"
WHOLE, RESAMPLED = "whole file", "resampled"
_METHOD = (
    "Prompts are drawn first, with replacement, and each brings its sequences, up to half a batch. "
    "An estimator's error on the whole file counts as bias only where it is clearly more than "
    "chance. Resampling cannot show a tail that the file lacks."
)


def _part(results: Results, batch: str) -> pd.DataFrame:
    return results.table[results.table["batch"] == batch]


def size_of(results: Results) -> str:
    row = _part(results, WHOLE).iloc[0]
    return f"{row['tokens']:,.0f} tokens in {row['sequences']:,} sequences"


def estimates(results: Results, models: str, size: str) -> Presentation:
    if (rows := _part(results, WHOLE)).empty:
        return Presentation()
    names, truth = rows["estimator"], rows["true_kl"].iloc[0]
    means, gaps = (measured(rows, column, names, names) for column in ("mean", "bias"))
    has_ends = "low" in rows  # older folders hold only the error
    if has_ends:
        means = points(
            names,
            names,
            measured=rows["mean"],
            reliable=rows["reliable"],
            low=rows["low"],
            high=rows["high"],
        )
    title = f"the estimate, {'with its 95% interval' if has_ends else '± one standard error'}"
    panels = [
        Panel(
            title,
            means,
            "",
            "mean over tokens, nats",
            kind="dots",
            yscale="linear",
            levels={"exact KL": truth},
        ),
        Panel(
            "its error, ± one standard error",
            gaps,
            "",
            "estimate − exact KL, nats",
            kind="dots",
            yscale="linear",
            levels={"exact KL": 0},
        ),
    ]
    others = rows[names != EXACT]
    is_off = others["reliable"] & (others["bias"].abs() > 3 * others["bias_se"])
    clauses = [
        f"{row['estimator']} misses it by {measurement(row['bias'], row['bias_se'])}"
        for row in others[is_off].to_dict("records")
    ]
    if agree := list(others["estimator"][others["reliable"] & ~is_off]):
        clauses.insert(
            0, f"{listed(agree)} agree{'s' * (len(agree) == 1)} with it to three standard errors"
        )
    if shaky := list(others["estimator"][~others["reliable"]]):
        clauses.append(f"the error of {listed(shaky)} cannot be trusted")
    finding = "; ".join([f"The exact KL is {number(truth)} nats a token", *clauses]) + "."
    what = "Each estimate beside the exact KL at the same positions, from the whole vocabulary."
    sample = f"The file has {size}. Errors are by prompt if it names prompts."
    chart = results.chart(
        "estimates", what, panels, point=finding, distributions=models, sample=sample
    )
    return Presentation([chart], [finding])


def rmse(results: Results, models: str, size: str, replicates: int) -> Presentation:
    if (rows := _part(results, RESAMPLED)).empty:
        return Presentation()
    data = measured(rows, "rmse", rows["estimator"], rows["sequences"], relative=True)
    panel = Panel("", data, "sequences in a batch", "RMSE ÷ KL", xscale="log", yscale="log")
    what = (
        "The root mean square error (RMSE) of a batch's estimate, as a multiple of the "
        "file's exact KL."
    )
    method = _METHOD if "prompts" in rows else "Sequences are drawn singly."  # as they once were
    sample = f"Each has {replicates:,} batches resampled from {size}; seed {results.seed}. {method}"
    finding = _lowest(rows[rows["estimator"] != EXACT])
    chart = results.chart("rmse", what, [panel], point=finding, distributions=models, sample=sample)
    groups = [(f"{count} sequences", mine) for count, mine in rows.groupby("sequences")]
    varied = along_parameters(
        results, groups, "rmse", what, relative=True, distributions=models, sample=sample
    )
    return Presentation([chart], [finding]) + varied


def _lowest(rows: pd.DataFrame) -> str:
    rows = rows[rows["sequences"] == rows["sequences"].max()]
    if len(rows) < 2:
        return ""
    rows = by_rmse(rows, rows["true_kl"], ("sequences",))
    if not (who := standings(rows, ["sequences"], "the lowest error", "size")):
        return ""
    return (
        f"{who} From the sampled tokens alone, in batches of {rows['sequences'].iloc[0]:,} "
        "sequences, it is "
        f"{number(100 * rows['least'].iloc[0], 2)}% of the KL."
    )


def headline(results: Results) -> Presentation:
    rows, lines = _part(results, WHOLE), []
    numbers: dict[str, Number] = {"exact-kl": number(rows["true_kl"].iloc[0])}
    for row in rows.to_dict("records"):
        line = [row["estimator"]]
        for column in ("mean", "bias"):
            found = measurement(row[column], row.get(f"{column}_se", 0))
            line.append(found.text + "†" * (not row["reliable"]))
            numbers[unused(name_of(column, row["estimator"]), numbers)] = Number(found, line[-1])
        lines.append(line)
    caption = (
        f"Estimates of the KL of a token, in nats, from {size_of(results)}, ± one standard error. "
        f"The exact KL is {numbers['exact-kl']}."
    )
    caption += " † Its error cannot be trusted." * (not rows["reliable"].all())
    sheet = Sheet(caption, ["estimator", "estimate", "less exact"], lines, 1)
    return Presentation(headline=[sheet], numbers=numbers)
