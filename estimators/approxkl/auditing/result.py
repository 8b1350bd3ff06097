"""What an audit found, as data, as JSON and as one screen of text."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from approxkl._core.rounding import percent, short, span, with_error
from approxkl._core.text import aligned, listed, plural, printable, wrapped
from approxkl.auditing.findings import Finding
from approxkl.inference.result import Estimate, headline
from approxkl.io.fields import is_named_as
from approxkl.io.rollouts import place_of

JSON_VERSION = 1
GAP = "KL(sampler‖trainer)"


@dataclass(frozen=True)
class Gap:
    """How far the trainer's log-probs are from the sampler's, as a token mean."""

    estimate: Estimate  # of KL(sampler‖trainer)
    k3: Estimate
    mean_weight: float  # of trainer/sampler
    effective_sample_size: float  # in tokens
    tokens: int  # that the sampler scored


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

    def to_dict(self) -> dict[str, Any]:
        """Return what `approxkl audit --json` prints. inf and NaN become None."""
        whole: dict[str, Any] = {"version": JSON_VERSION} | asdict(self)
        for name, (tokens, sequences) in whole.pop("signs").items():
            whole["estimates"][name] |= {
                "negative_fraction": tokens,
                "negative_sequences": sequences,
            }
        interval = {"interval": whole.pop("exact_interval")}
        whole["exact"] = self.exact and {
            "value": self.exact[0],
            "stderr": self.exact[1],
            **interval,
        }
        return dict(for_json(whole))

    def __repr__(self) -> str:
        return _describe_audit(self)


def other_doubts(audit: Audit) -> dict[str, str]:
    """Return, by code, the recommended estimate's warnings that no finding already gives."""
    best, found = audit.recommended, {finding.code for finding in audit.findings}
    pairs = zip(best.codes, best.warnings, strict=True)
    return {code: warning for code, warning in pairs if code not in found}


def _describe_audit(audit: Audit) -> str:
    best, warnings = audit.recommended, [f"warning: {w}" for w in other_doubts(audit).values()]
    size = plural(audit.tokens, "token") + (
        f" in {plural(audit.sequences, 'sequence')}" if audit.sequences != audit.tokens else ""
    )
    rows = [["", "estimate", "negative tokens", "negative sequences"]]
    for name, one in audit.estimates.items():
        value = with_error(one.value, one.stderr) + ("" if one.reliable else " ?")
        rows.append([name, value, *map(percent, audit.signs[name])])
    if audit.exact:
        rows.append(["exact", with_error(*audit.exact), "", ""])
    said = {*other_doubts(audit), *(one.code for one in audit.findings if one.is_fault)}
    faults = [finding.code for finding in audit.findings if finding.is_fault]
    return screen(
        (f"{audit.source}: " if audit.source else "") + size,
        *sources(audit),
        "",
        *_leading(audit),
        *[f"Read the finding {faults[0]} before using this." for _ in faults[:1]],
        wrapped(
            f"It is the {audit.aggregate}, in nats. Errors are by {best.unit}, of which there are "
            f"{best.clusters:,}. {best.reason}"
        ),
        *(["", _describe_gap(audit, audit.gap, said)] if audit.gap else []),
        "",
        aligned(rows),
        *_unreliable_rows(audit),
        f"mean of r {short(audit.mean_ratio, 4)}; largest log-ratio "
        f"{short(audit.largest_log_ratio)}; "
        f"the top 10 tokens carry {percent(audit.top_share)} of k3",
        "",
        *finding_lines(((finding, "") for finding in audit.findings), warnings),
    )


def _leading(audit: Audit) -> list[str]:
    if not (audit.exact and audit.exact_interval and math.isfinite(audit.exact[0])):
        return [headline(audit.recommended, GAP if is_of_the_gap(audit) else "KL(q‖p)")]
    low, value, high = span(audit.exact_interval[0], audit.exact[0], audit.exact_interval[1])
    return [
        f"By the saved exact KL, KL(q‖p) is {low} to {high} (95% interval); "
        f"on these prefixes {value}",
        wrapped(f"By the sampled tokens, {headline(audit.recommended)}"),
    ]


def _unreliable_rows(audit: Audit) -> list[str]:
    doubts = [
        f"{name} ({', '.join(one.codes)})"
        for name, one in audit.estimates.items()
        if not one.reliable
    ]
    return (
        [wrapped(f"? marks an error bar that is not reliable: {listed(doubts)}")] if doubts else []
    )


def is_of_the_gap(audit: Audit) -> bool:
    """Tell whether the file has a sampler and no reference, so that its KL is the gap."""
    return audit.gap is not None and is_named_as("sampler", audit.fields.get("policy", ""))


def _describe_gap(audit: Audit, gap: Gap, said: set[str]) -> str:
    k3 = with_error(gap.k3.value, gap.k3.stderr) + ("" if gap.k3.reliable else " (not reliable)")
    return "\n".join(
        [
            *([] if is_of_the_gap(audit) else [wrapped(headline(gap.estimate, GAP))]),
            wrapped(
                f"That is the gap for each token; k3 gives {k3}. The mean weight trainer/sampler "
                f"is {short(gap.mean_weight, 5)}, and the effective sample size is "
                f"{gap.effective_sample_size:,.0f} of {plural(gap.tokens, 'token')}.",
                0,
            ),
            *(
                wrapped(f"warning, with the sampler as q and the trainer as p: {warning}")
                for code, warning in zip(gap.estimate.codes, gap.estimate.warnings, strict=True)
                if code not in said and not gap.estimate.reliable
            ),
        ]
    )


def screen(*lines: str) -> str:
    return printable("\n".join(lines))


def sources(audit: Audit) -> list[str]:
    fields = ", ".join(f"{role} = {name}" for role, name in audit.fields.items())
    lines = ([f"fields: {fields}"] if fields else []) + [f"note: {note}" for note in audit.notes]
    return [wrapped(line) for line in lines]


def finding_lines(findings: Iterable[tuple[Finding, str]], warnings: list[str]) -> list[str]:
    lines = []
    for finding, when in findings:
        lines.append(wrapped(f"[{finding.code}{when}] {finding.message}"))
        for token in finding.tokens:
            text = token["token"] if token["text"] is None else token["text"]
            lines.append(
                f"    {place_of(token)}: policy {token['logprob']:.4g}, reference "
                f"{token['ref_logprob']:.4g}" + (f", token {text!r}" if text is not None else "")
            )
    return [*lines, *map(wrapped, warnings)] or ["No findings."]


def for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: for_json(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(one) for one in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
