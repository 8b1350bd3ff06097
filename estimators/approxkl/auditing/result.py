"""What an audit found, of one step or of a run, as data, as JSON and as one screen of text.

Either screen has the same four parts: a title, where the numbers came from, the numbers, and the
findings. Only the numbers differ: a step shows each estimator, and a run a row for each step.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from approxkl._core.rounding import percent, short, span, with_error
from approxkl._core.text import aligned, listed, plural, printable, wrapped
from approxkl.auditing.findings import Finding
from approxkl.inference.estimation import LOOSE_END, Estimate, headline, is_loose
from approxkl.io.fields import is_named_as
from approxkl.io.rollouts import place_of

JSON_VERSION = 1
GAP = "KL(sampler‖trainer)"
_MOST_STEPS = 20  # on a screen, besides those at which a finding first appears


@dataclass(frozen=True)
class Gap:
    """How far the trainer's log-probs are from the sampler's, as a token mean."""

    estimate: Estimate  # of KL(sampler‖trainer)
    k3: Estimate
    mean_weight: float  # of trainer/sampler
    effective_sample_size: float  # in tokens
    tokens: int  # that the sampler scored


@dataclass(frozen=True)
class Bound:
    """The mean of `kl_lower_bound` on these prefixes, and its 95% interval over prefixes."""

    value: float
    stderr: float
    interval: tuple[float, float]


@dataclass(frozen=True, repr=False)
class Audit:
    """`recommended` is weighted for a sampler, if a sound one was saved; `estimates` never are."""

    source: str
    aggregate: str
    tokens: int
    sequences: int
    recommended: Estimate
    estimates: Mapping[str, Estimate]  # k1, k2 and k3
    signs: Mapping[str, tuple[float, float]]  # the shares of negative tokens and sequences
    exact: tuple[float, float] | None  # the saved exact KL on these prefixes, and its error
    mean_ratio: float
    largest_log_ratio: float  # in size; it keeps its sign
    top_share: float  # of k3, in the ten largest tokens
    findings: tuple[Finding, ...]
    fields: Mapping[str, str]
    notes: tuple[str, ...]
    exact_interval: tuple[float, float] | None = None  # 95%, over prefixes
    gap: Gap | None = None  # between sampler and trainer
    lower_bound: Bound | None = None  # from the top log-probs

    def to_dict(self) -> dict[str, Any]:
        """Return what `approxkl audit --json` prints. inf and NaN become None."""
        whole: dict[str, Any] = {"version": JSON_VERSION} | asdict(self)
        for name, (tokens, sequences) in whole.pop("signs").items():
            whole["estimates"][name].update(negative_fraction=tokens, negative_sequences=sequences)
        interval = whole.pop("exact_interval")
        if self.exact:
            whole["exact"] = {"value": self.exact[0], "stderr": self.exact[1], "interval": interval}
        return dict(for_json(whole))

    def __repr__(self) -> str:
        title = plural(self.tokens, "token")
        if self.sequences != self.tokens:
            title += f" in {plural(self.sequences, 'sequence')}"
        return _screen(
            f"{self.source}: {title}" if self.source else title,
            _sources(self),
            _step_numbers(self),
            [(f"[{finding.code}]", finding) for finding in self.findings],
            [f"warning: {warning}" for warning in warnings_of(self).values()],
        )


def warnings_of(audit: Audit) -> dict[str, str]:
    """Return, by code, the recommended estimate's warnings that no finding already gives."""
    best, found = audit.recommended, {finding.code for finding in audit.findings}
    if "not-drawn" in found:  # which moves the mean of r
        found.add("ratio-mean")
    pairs = zip(best.codes, best.warnings, strict=True)
    return {code: warning for code, warning in pairs if code not in found}


def is_of_the_gap(audit: Audit) -> bool:
    """Tell whether the file has a sampler and no reference, so that its KL is the gap."""
    return audit.gap is not None and is_named_as("sampler", audit.fields.get("policy", ""))


@dataclass(frozen=True)
class Run:
    steps: tuple[tuple[float, Audit], ...]  # in numeric order
    files: int  # that were read
    passed_over: Mapping[str, str]  # why, by path
    notes: tuple[str, ...]

    def count(self, code: str) -> int:
        """Return at how many steps a finding or a warning is raised."""
        return sum(
            code in (*audit.recommended.codes, *(finding.code for finding in audit.findings))
            for _, audit in self.steps
        )

    def how_often(self, code: str) -> str:
        return f"{self.count(code):,} of {plural(len(self.steps), 'step')}"

    def first_findings(self) -> dict[str, tuple[float, Finding]]:
        """Return, by code, each finding as it first appears, with that step."""
        first: dict[str, tuple[float, Finding]] = {}
        for step, audit in self.steps:
            for finding in audit.findings:
                first.setdefault(finding.code, (step, finding))
        return first

    def warnings(self) -> list[str]:
        """Return each warning that is at no step a finding, as it first appears."""
        said, lines = set(self.first_findings()), []
        for step, audit in self.steps:
            for code, warning in warnings_of(audit).items():
                if code not in said:
                    said.add(code)
                    when = f"at {self.how_often(code)}, first at step {step}"
                    lines.append(f"warning, {when}: {warning}")
        return lines

    def shares_steps(self) -> bool:
        """Tell whether two rows have one step, so that a table must name their files."""
        return len({step for step, _ in self.steps}) < len(self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "steps": [{"step": step} | audit.to_dict() for step, audit in self.steps],
            "findings": [
                for_json(asdict(finding)) | {"step": step, "count": self.count(code)}
                for code, (step, finding) in self.first_findings().items()
            ],
            "passed_over": dict(self.passed_over),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        first, size = self.first_findings(), len(self.steps)
        stride, onsets = math.ceil(size / _MOST_STEPS), {step for step, _ in first.values()}
        shown = [
            (step, audit)
            for index, (step, audit) in enumerate(self.steps)
            if index % stride == 0 or index == size - 1 or step in onsets
        ]
        units = " or ".join(sorted({audit.recommended.unit for _, audit in self.steps}))
        title = f"{plural(size, 'step')} from {plural(self.files, 'file')}, with errors by {units}"
        if len(shown) < size:
            title += f"; {len(shown)} are shown, and --out or --json gives all"
        sources = [line for _, audit in self.steps for line in _sources(audit)]
        sources += [f"note: {note}" for note in self.notes]
        for why in dict.fromkeys(self.passed_over.values()):
            paths = [path for path, its in self.passed_over.items() if its == why]
            sources.append(f"note: passed over, since {why}: {listed(paths, 6)}")
        findings = [
            (f"[{code}, first at step {step}] At {self.how_often(code)}.", finding)
            for code, (step, finding) in first.items()
        ]
        return _screen(title, sources, _run_numbers(self, shown), findings, self.warnings())


def _screen(
    title: str,
    sources: list[str],
    numbers: Iterable[str],
    findings: list[tuple[str, Finding]],
    warnings: list[str],
) -> str:
    lines = [title, *map(wrapped, dict.fromkeys(sources)), "", *numbers, ""]
    for heading, finding in findings:
        lines.append(wrapped(f"{heading} {finding.message}"))
        for token in finding.tokens:
            sides = f"policy {token['logprob']:.4g}, reference {token['ref_logprob']:.4g}"
            text = token["token"] if token["text"] is None else token["text"]
            quoted = "" if text is None else f", token {text!r}"
            lines.append(f"    {place_of(token)}: {sides}{quoted}")
    lines += map(wrapped, warnings)
    if not findings and not warnings:
        lines.append("No findings.")
    return printable("\n".join(lines))


def _sources(audit: Audit) -> list[str]:
    notes = [f"note: {note}" for note in audit.notes]
    fields = ", ".join(f"{role} = {name}" for role, name in audit.fields.items())
    return [f"fields: {fields}", *notes] if fields else notes


def _step_numbers(audit: Audit) -> Iterator[str]:
    best = audit.recommended
    if audit.exact and audit.exact_interval and math.isfinite(audit.exact[0]):
        low, value, high = span(audit.exact_interval[0], audit.exact[0], audit.exact_interval[1])
        yield (
            f"By the saved exact KL, KL(q‖p) is {low} to {high} (95% interval); "
            f"on these prefixes {value}"
        )
        yield wrapped(f"By the sampled tokens, {headline(best)}")
    else:
        yield headline(best, GAP if is_of_the_gap(audit) else "KL(q‖p)")
    if bound := audit.lower_bound:
        low, value, _ = span(bound.interval[0], bound.value, bound.interval[1])
        yield wrapped(
            f"By kl_lower_bound, whoever drew the tokens, KL(q‖p) is at least {low} (lower end of "
            f"a 95% interval); on these prefixes at least {value}"
        )
    faults = [finding.code for finding in audit.findings if finding.is_fault]
    if faults:
        yield f"Read the finding {faults[0]} before using this."
    yield wrapped(
        f"It is the {audit.aggregate}, in nats. Errors are by {best.unit}, of which there are "
        f"{best.clusters:,}. {best.reason}"
    )
    if audit.gap:
        yield ""
        if not is_of_the_gap(audit):
            yield wrapped(headline(audit.gap.estimate, GAP))
        yield from _gap_numbers(audit.gap, said={*warnings_of(audit), *faults})

    rows, unreliable = [["", "estimate", "negative tokens", "negative sequences"]], []
    for name, one in audit.estimates.items():
        cell = _marked(with_error(one.value, one.stderr), one)
        rows.append([name, cell, *map(percent, audit.signs[name])])
        if not one.reliable:
            unreliable.append(f"{name} ({', '.join(one.codes)})")
    if audit.exact:
        rows.append(["exact", with_error(*audit.exact), "", ""])
    yield ""
    yield aligned(rows)
    if unreliable:
        yield wrapped(f"? marks an error bar that is not reliable: {listed(unreliable)}")
    yield (
        f"mean of r {short(audit.mean_ratio, 4)}; largest log-ratio "
        f"{short(audit.largest_log_ratio)}; "
        f"the top 10 tokens carry {percent(audit.top_share)} of k3"
    )


def _gap_numbers(gap: Gap, said: set[str]) -> Iterator[str]:
    k3 = with_error(gap.k3.value, gap.k3.stderr) + ("" if gap.k3.reliable else " (not reliable)")
    yield wrapped(
        f"That is the gap for each token; k3 gives {k3}. The mean weight trainer/sampler "
        f"is {short(gap.mean_weight, 5)}, and the effective sample size is "
        f"{gap.effective_sample_size:,.0f} of {plural(gap.tokens, 'token')}.",
        0,
    )
    for code, warning in zip(gap.estimate.codes, gap.estimate.warnings, strict=True):
        if code not in said and not gap.estimate.reliable:
            yield wrapped(f"warning, with the sampler as q and the trainer as p: {warning}")


def _run_numbers(run: Run, shown: list[tuple[float, Audit]]) -> Iterator[str]:
    is_gap_only = all(is_of_the_gap(audit) for _, audit in run.steps)
    shares_steps = run.shares_steps()
    kl_rows, gap_rows = [], []
    for step, audit in shown:
        place = {"step": str(step), "source": audit.source} if shares_steps else {"step": str(step)}
        row = dict(place)
        if audit.exact:
            row["exact"] = with_error(*audit.exact)
        row |= _interval_cells("estimate", audit.recommended)
        if audit.lower_bound:
            row["lower bound"] = with_error(audit.lower_bound.value, audit.lower_bound.stderr)
        for name in ("k1", "k3"):
            row[name] = with_error(audit.estimates[name].value, audit.estimates[name].stderr)
        row["mean r"] = short(audit.mean_ratio, 4)
        row["findings"] = " ".join(finding.code for finding in audit.findings)
        kl_rows.append(row)
        if audit.gap:
            row = dict(place) if is_gap_only else place | _interval_cells(GAP, audit.gap.estimate)
            row["mean weight"] = short(audit.gap.mean_weight, 4)
            row["effective sample size"] = f"{audit.gap.effective_sample_size:,.0f}"
            gap_rows.append(row)
    tables = "\n\n".join(_table(rows) for rows in (kl_rows, gap_rows) if rows)
    yield tables
    if "?" in tables:
        yield "? marks an unreliable interval."
    for step, audit in run.steps:
        if is_loose(audit.recommended.stderr, audit.estimates["k1"].stderr):
            yield wrapped(f"note, first at step {step}: {LOOSE_END}")
            break


def _table(rows: list[dict[str, str]]) -> str:
    header = max(rows, key=len)
    return aligned([list(header), *([row.get(name, "") for name in header] for row in rows)])


def _interval_cells(name: str, estimate: Estimate) -> dict[str, str]:
    low, value, high = span(estimate.interval[0], estimate.value, estimate.interval[1])
    return {name: value, "95% interval": _marked(f"{low} to {high}", estimate)}


def _marked(cell: str, estimate: Estimate) -> str:
    return cell if estimate.reliable else f"{cell} ?"


def for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: for_json(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(one) for one in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
