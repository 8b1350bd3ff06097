"""The tables and figures of `approxkl audit --out`, in a folder like a study's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.text import plural
from approxkl.auditing.result import GAP, Audit, Run, is_of_the_gap, warnings_of
from approxkl.inference.estimation import Estimate
from approxkl.io.rollouts import Rollouts
from approxkl.plot.charts import Chart, Look, Panel, points
from approxkl.study import folder, provenance
from approxkl.study.figures.finishing import looks_for
from approxkl.study.figures.measures import KL_LABEL
from approxkl.study.figures.results import Presentation
from approxkl.study.files import files_of
from approxkl.tables.sheets import sheet_of

NAME = "audit"
_EXACT = "the saved exact KL"
# A run starts at a KL of 0, which a log scale cannot show.
_LINEAR: dict[str, Any] = {"xscale": "linear", "yscale": "linear"}
_SIGNS = {
    "mean_ratio": ("are the draws q's?", "mean of r"),
    "largest_log_ratio": ("is there a spike?", "largest |log r|"),
    "top_share": ("do a few tokens carry k3?", "top 10's share"),
}


def write_audit(out: Path, audit: Audit, rollouts: Rollouts, verdict: list[str]) -> None:
    best = audit.recommended
    estimates = {**audit.estimates, "auto": best}
    signs = pd.DataFrame(audit.signs, ["negative_fraction", "negative_sequences"]).T
    table = pd.DataFrame(
        [(name, e.reliable, *e.interval, e.value, e.stderr) for name, e in estimates.items()],
        columns=["estimator", "reliable", "low", "high", "value", "value_se"],
    ).join(signs, on="estimator")
    log_ratio = (rollouts.ref_logprob - rollouts.logprob.astype(float))[rollouts.mask]
    counts, edges = np.histogram(log_ratio[np.isfinite(log_ratio)].clip(-50, 50), 60)
    levels = {"kl_lower_bound": audit.lower_bound.value} if audit.lower_bound else {}
    levels = {_EXACT: audit.exact[0]} if audit.exact else levels
    dots = Panel(
        "the estimates",
        _intervals(list(estimates), list(estimates.items())),
        "estimator",
        f"{audit.aggregate}, nats",
        kind="dots",
        levels=levels,
    )
    histogram = Panel(
        "the tokens",
        points("", (edges[1:] + edges[:-1]) / 2, measured=counts),
        "log r, cut at ±50",
        "tokens",
        kind="steps",
        xscale="linear",
        yscale="log",
    )
    size = f"{audit.tokens:,} tokens, with errors by {best.unit} ({best.clusters:,})"
    what = "Estimates of KL(q‖p), and a histogram of the log-ratio."
    chart = Chart("estimates", what, [dots, histogram], sample=f"There are {size}.")
    findings = [f"{finding.code}: {finding.message}" for finding in audit.findings]
    findings += [f"warning: {warning}." for warning in warnings_of(audit).values()]
    title = f"95% intervals for KL(q‖p) from {size}"
    sheets = [sheet_of(table.drop(columns="value_se"), title, ["estimator"])]
    _write(out, audit, table, chart, Presentation([], verdict + findings, sheets, sheets))


def write_run(out: Path, run: Run, verdict: list[str]) -> None:
    table = pd.DataFrame(_row(step, audit) for step, audit in run.steps)
    if not run.shares_steps():
        del table["source"]
    kl = _intervals("auto", [(step, audit.recommended) for step, audit in run.steps])
    if "exact" in table:
        kl = pd.concat([kl, points(_EXACT, table["step"], exact=table["exact"])])
    panels = [Panel("the KL", kl, "step", KL_LABEL, **_LINEAR)]
    gaps = [(step, a.gap.estimate) for step, a in run.steps if a.gap and not is_of_the_gap(a)]
    if gaps:
        panels.append(Panel("the sampler's gap", _intervals("auto", gaps), "step", GAP, **_LINEAR))
    for column, (title, label) in _SIGNS.items():
        data = points("", table["step"], measured=table[column].abs())
        levels = {"": 1} if column == "mean_ratio" else {}
        panels.append(Panel(title, data, "step", label, xscale="linear", levels=levels))
    sizes = dict.fromkeys(f"{size:,}" for size in table["tokens"].agg(["min", "max"]))
    size = f"The run has {plural(len(table), 'step')} of {' to '.join(sizes)} tokens."
    what = "KL(q‖p) over a training run, and three signs of trouble, which have no intervals."
    chart = Chart("steps", what, panels, sample=size, columns=2)
    findings = [
        f"{code} appears at {run.how_often(code)}, first at step {step}."
        for code, (step, _) in run.first_findings().items()
    ]
    findings += [f"{warning}." for warning in run.warnings()]
    sheets = [sheet_of(table, "KL(q‖p) over a training run", ["step"])]
    _write(out, run, table, chart, Presentation([], verdict + findings, sheets=sheets))


def _row(step: float, audit: Audit) -> dict[str, Any]:
    best, gap = audit.recommended, audit.gap
    row: dict[str, Any] = {"step": step, "source": audit.source, "tokens": audit.tokens}
    row["low"], row["high"] = best.interval
    row["value"], row["reliable"] = best.value, best.reliable
    for name in ("k1", "k3"):
        row[name], row[f"{name}_se"] = audit.estimates[name].value, audit.estimates[name].stderr
    row |= {column: getattr(audit, column) for column in _SIGNS}
    row["findings"] = " ".join(finding.code for finding in audit.findings)
    if audit.exact and audit.exact_interval:
        row["exact"], row["exact_se"] = audit.exact
        row["exact_low"], row["exact_high"] = audit.exact_interval
    if bound := audit.lower_bound:
        row["lower_bound"], row["lower_bound_se"] = bound.value, bound.stderr
    if gap:
        row["gap"], row["gap_reliable"] = gap.estimate.value, gap.estimate.reliable
        row["gap_low"], row["gap_high"] = gap.estimate.interval
        row["mean_weight"] = gap.mean_weight
        row["effective_sample_size"] = gap.effective_sample_size
    return row


def _intervals(series: object, estimates: Sequence[tuple[Any, Estimate]]) -> pd.DataFrame:
    """Return a point with its interval for each place on the axis."""
    rows = pd.DataFrame(
        [(x, one.value, one.stderr, one.reliable, *one.interval) for x, one in estimates],
        columns=["x", "measured", "error", "reliable", "low", "high"],
    )
    return points(series, **rows)


def _write(
    out: Path, result: Audit | Run, table: pd.DataFrame, chart: Chart, text: Presentation
) -> None:
    chart = replace(chart, looks=looks_for(chart.series, {}) | {_EXACT: Look("#000000")})
    shown = replace(text, charts=[chart], findings=text.findings or ["No findings."])
    about = {
        "title": "Audit of real log-probs",
        "audit": result.to_dict(),
        "versions": provenance.versions(),
    }
    tables = {"table": table}
    folder.publish(out, NAME, lambda label: files_of(NAME, label, tables, shown, about), "audit")
