"""The tables and figures of `approxkl audit --out`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.text import plural
from approxkl.auditing.result import GAP, Audit, is_of_the_gap, other_doubts
from approxkl.auditing.run import Run
from approxkl.inference.result import Estimate
from approxkl.io.rollouts import Rollouts
from approxkl.plot.charts import Chart, Look, Panel, points
from approxkl.study import folder, provenance
from approxkl.study.figures.measures import KL_LABEL
from approxkl.study.figures.palette import looks_for
from approxkl.study.files import Destination, Presentation, files_of
from approxkl.tables.sheets import sheet_of

NAME = "audit"
_ESTIMATE, _EXACT = "auto", "the saved exact KL"
# A run starts at a KL of 0, which a log scale cannot show.
_LINEAR: dict[str, Any] = {"xscale": "linear", "yscale": "linear"}
_SIGNS = {
    "mean_ratio": ("are the draws q's?", "mean of r"),
    "largest_log_ratio": ("is there a spike?", "largest |log r|"),
    "top_share": ("do a few tokens carry k3?", "top 10's share"),
}


def write_audit(out: Path, audit: Audit, rollouts: Rollouts) -> None:
    table = pd.DataFrame(
        {
            "estimator": name,
            "reliable": one.reliable,
            "low": one.interval[0],
            "high": one.interval[1],
            "value": one.value,
            "value_se": one.stderr,
            **dict(
                zip(
                    ("negative_fraction", "negative_sequences"),
                    audit.signs.get(name, ()),
                    strict=False,
                )
            ),
        }
        for name, one in {**audit.estimates, "auto": audit.recommended}.items()
    )
    size = (
        f"{audit.tokens:,} tokens, with errors by {audit.recommended.unit} "
        f"({audit.recommended.clusters:,})"
    )
    names = table["estimator"]
    estimates = _intervals(names, names, table)
    log_ratio = (rollouts.ref_logprob - rollouts.logprob.astype(float))[rollouts.mask]
    counts, edges = np.histogram(log_ratio[np.isfinite(log_ratio)].clip(-50, 50), 60)
    tokens = points("", (edges[1:] + edges[:-1]) / 2, measured=counts)
    panels = [
        Panel(
            "the estimates",
            estimates,
            "estimator",
            f"{audit.aggregate}, nats",
            kind="dots",
            levels={_EXACT: audit.exact[0]} if audit.exact else {},
        ),
        Panel(
            "the tokens",
            tokens,
            "log r, cut at ±50",
            "tokens",
            kind="steps",
            xscale="linear",
            yscale="log",
        ),
    ]
    findings = [f"{finding.code}: {finding.message}" for finding in audit.findings]
    findings += [f"warning: {warning}." for warning in other_doubts(audit).values()]
    sheets = [
        sheet_of(
            table.drop(columns="value_se"), f"95% intervals for KL(q‖p) from {size}", ["estimator"]
        )
    ]
    chart = Chart(
        "estimates",
        "Estimates of KL(q‖p), and a histogram of the log-ratio.",
        panels,
        sample=f"There are {size}.",
    )
    _write(out, table, Presentation([chart], findings or ["No findings."], sheets, sheets), audit)


def write_run(out: Path, run: Run) -> None:
    table = pd.DataFrame(run.rows())
    steps, audits = table["step"], [audit for _, audit in run.steps]
    drawn = [_intervals(_ESTIMATE, steps, _rows_of([one.recommended for one in audits]))]
    if "exact" in table:
        drawn.append(points(_EXACT, steps, exact=table["exact"]))
    panels = [Panel("the KL", pd.concat(drawn), "step", KL_LABEL, **_LINEAR)]
    if gaps := [
        (step, one.gap.estimate) for step, one in run.steps if one.gap and not is_of_the_gap(one)
    ]:
        rows = _rows_of([estimate for _, estimate in gaps])
        data = _intervals(_ESTIMATE, pd.Series([step for step, _ in gaps]), rows)
        panels.append(Panel("the sampler's gap", data, "step", GAP, **_LINEAR))
    for column, (title, label) in _SIGNS.items():
        data, levels = (
            points("", steps, measured=table[column].abs()),
            {"": 1} if column == "mean_ratio" else {},
        )
        panels.append(Panel(title, data, "step", label, xscale="linear", levels=levels))
    sizes = dict.fromkeys(f"{size:,}" for size in table["tokens"].agg(["min", "max"]))
    size = f"The run has {plural(len(table), 'step')} of {' to '.join(sizes)} tokens."
    findings = [
        f"{code} appears at {run.how_often(code)}, first at step {step}."
        for code, (step, _) in run.first_seen.items()
    ] + [f"{warning}." for warning in run.warnings]
    what = "KL(q‖p) over a training run, and three signs of trouble, which have no intervals."
    chart = Chart("steps", what, panels, sample=size, columns=2)
    sheets = [sheet_of(table, "KL(q‖p) over a training run", ["step"])]
    _write(out, table, Presentation([chart], findings or ["No findings."], sheets=sheets), run)


def _rows_of(estimates: list[Estimate]) -> pd.DataFrame:
    return pd.DataFrame(
        [(one.value, one.stderr, *one.interval, one.reliable) for one in estimates],
        columns=["value", "value_se", "low", "high", "reliable"],
    )


def _intervals(series: object, x: object, rows: pd.DataFrame) -> pd.DataFrame:
    data = points(
        series, x, measured=rows["value"], error=rows["value_se"], reliable=rows["reliable"]
    )
    return data.assign(low=rows["low"], high=rows["high"])


def _write(out: Path, table: pd.DataFrame, shown: Presentation, result: Audit | Run) -> None:
    about = {
        "title": "Audit of real log-probs",
        "audit": result.to_dict(),
        "versions": provenance.versions(),
    }
    charts = [
        replace(chart, looks=looks_for(chart.series, {}) | {_EXACT: Look("#000000")})
        for chart in shown.charts
    ]

    def files_for(label: str) -> dict[str, bytes]:
        to = Destination(NAME, label)
        return files_of(to, {"table": table}, replace(shown, charts=charts), about)

    folder.publish(out, NAME, files_for, "audit")
