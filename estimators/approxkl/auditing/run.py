"""The audits of a training run's steps, as a table, as JSON and as text."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from approxkl._core.rounding import short, span, with_error
from approxkl._core.text import aligned, listed, plural, wrapped
from approxkl.auditing.faults import Finding
from approxkl.auditing.result import (
    GAP,
    JSON_VERSION,
    Audit,
    finding_lines,
    for_json,
    is_of_the_gap,
    other_doubts,
    screen,
    sources,
)
from approxkl.inference.result import LOOSE_END, is_loose

_MOST_STEPS = 20


@dataclass(frozen=True)
class Run:
    steps: tuple[tuple[float, Audit], ...]  # in numeric order
    files: int = 1
    passed_over: Mapping[str, str] = field(default_factory=dict)  # why, by path
    notes: tuple[str, ...] = ()

    def count(self, code: str) -> int:
        """Return at how many steps a finding or a doubt is raised."""
        return sum(
            code in (*audit.recommended.codes, *(finding.code for finding in audit.findings))
            for _, audit in self.steps
        )

    def how_often(self, code: str) -> str:
        return f"{self.count(code):,} of {plural(len(self.steps), 'step')}"

    @property
    def first_seen(self) -> dict[str, tuple[float, Finding]]:
        """Return, for each finding, the step at which it first appears."""
        first: dict[str, tuple[float, Finding]] = {}
        for step, audit in self.steps:
            for finding in audit.findings:
                first.setdefault(finding.code, (step, finding))
        return first

    @property
    def warnings(self) -> list[str]:
        """Return each doubt that is no finding, as it first appears."""
        first: dict[str, str] = {}
        for step, audit in self.steps:
            for code, warning in other_doubts(audit).items():
                if code not in first:
                    when = f"at {self.how_often(code)}, first at step {step}"
                    first[code] = f"warning, {when}: {warning}"
        return [line for code, line in first.items() if code not in self.first_seen]

    def rows(self) -> list[dict[str, Any]]:
        has_twins = len({step for step, _ in self.steps}) < len(self.steps)
        return [
            {
                "step": step,
                **({"source": audit.source} if has_twins else {}),
                "tokens": audit.tokens,
                "low": audit.recommended.interval[0],
                "high": audit.recommended.interval[1],
                "value": audit.recommended.value,
                "reliable": audit.recommended.reliable,
                "k1": audit.estimates["k1"].value,
                "k1_se": audit.estimates["k1"].stderr,
                "k3": audit.estimates["k3"].value,
                "k3_se": audit.estimates["k3"].stderr,
                "mean_ratio": audit.mean_ratio,
                "largest_log_ratio": audit.largest_log_ratio,
                "top_share": audit.top_share,
                "findings": " ".join(finding.code for finding in audit.findings),
            }
            | _extras_of(audit)
            for step, audit in self.steps
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "steps": [{"step": step} | audit.to_dict() for step, audit in self.steps],
            "findings": [
                for_json(asdict(finding)) | {"step": step, "count": self.count(finding.code)}
                for step, finding in self.first_seen.values()
            ],
            "passed_over": dict(self.passed_over),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        return _describe_run(self)


def _extras_of(audit: Audit) -> dict[str, Any]:
    """Return the columns that only some files allow."""
    columns: dict[str, Any] = {}
    if audit.exact and audit.exact_interval:
        columns |= {"exact": audit.exact[0], "exact_se": audit.exact[1]}
        columns |= dict(zip(("exact_low", "exact_high"), audit.exact_interval, strict=True))
    if gap := audit.gap:
        columns |= {"gap": gap.estimate.value, "gap_reliable": gap.estimate.reliable}
        columns |= dict(zip(("gap_low", "gap_high"), gap.estimate.interval, strict=True))
        columns |= {name: getattr(gap, name) for name in ("mean_weight", "effective_sample_size")}
    return columns


def _describe_run(run: Run) -> str:
    steps, first = run.rows(), run.first_seen
    stride, onsets = -(-len(steps) // _MOST_STEPS), {step for step, _ in first.values()}
    shown = [
        row
        for index, row in enumerate(steps)
        if index % stride == 0 or row is steps[-1] or row["step"] in onsets
    ]
    is_gap_only = all(is_of_the_gap(audit) for _, audit in run.steps)
    tables = [_table(list(map(_kl_cells, shown)))]
    if gaps := [_gap_cells(row, is_gap_only) for row in shown if "gap" in row]:
        tables += ["", _table(gaps)]
    units = sorted({audit.recommended.unit for _, audit in run.steps})
    loose = [
        step for step, a in run.steps if is_loose(a.recommended.stderr, a.estimates["k1"].stderr)
    ]
    return screen(
        f"{plural(len(steps), 'step')} from {plural(run.files, 'file')}, with errors by "
        + " or ".join(units)
        + (
            f"; {len(shown)} are shown, and --out or --json gives all"
            if len(shown) < len(steps)
            else ""
        ),
        *dict.fromkeys(line for _, audit in run.steps for line in sources(audit)),
        *(wrapped(f"note: {note}") for note in (*run.notes, *_passed_over(run))),
        "",
        *tables,
        *(["? marks an unreliable interval."] if "?" in "".join(tables) else []),
        *(wrapped(f"note, first at step {step}: {LOOSE_END}") for step in loose[:1]),
        "",
        *finding_lines(
            (
                (
                    replace(finding, message=f"At {run.how_often(code)}. {finding.message}"),
                    f", first at step {step}",
                )
                for code, (step, finding) in first.items()
            ),
            run.warnings,
        ),
    )


def _table(rows: list[dict[str, str]]) -> str:
    header = max(map(list[str], rows), key=len)
    return aligned([header, *([row.get(name, "") for name in header] for row in rows)])


def _with_interval(low: float, value: float, high: float, is_reliable: bool) -> list[str]:
    lowest, best, highest = span(low, value, high)
    return [best, f"{lowest} to {highest}" + ("" if is_reliable else " ?")]


def _place_cells(row: dict[str, Any]) -> dict[str, str]:
    return {name: str(row[name]) for name in ("step", "source") if name in row}


def _kl_cells(row: dict[str, Any]) -> dict[str, str]:
    cells = _place_cells(row)
    if "exact" in row:
        cells["exact"] = with_error(row["exact"], row["exact_se"])
    figures = (row[name] for name in ("low", "value", "high", "reliable"))
    cells["estimate"], cells["95% interval"] = _with_interval(*figures)
    cells |= {name: with_error(row[name], row[f"{name}_se"]) for name in ("k1", "k3")}
    return cells | {"mean r": short(row["mean_ratio"], 4), "findings": row["findings"]}


def _gap_cells(row: dict[str, Any], is_shown_above: bool) -> dict[str, str]:
    cells = _place_cells(row)
    if not is_shown_above:
        figures = (row[name] for name in ("gap_low", "gap", "gap_high", "gap_reliable"))
        cells[GAP], cells["95% interval"] = _with_interval(*figures)
    cells["mean weight"] = short(row["mean_weight"], 4)
    return cells | {"effective sample size": f"{row['effective_sample_size']:,.0f}"}


def _passed_over(run: Run) -> list[str]:
    return [
        f"passed over, since {why}: "
        + listed([path for path, its in run.passed_over.items() if its == why], 6)
        for why in dict.fromkeys(run.passed_over.values())
    ]
