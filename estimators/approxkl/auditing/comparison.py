"""`compare`: which of two KLs is larger, or that the data cannot tell.

Each side is audited first, so a comparison is no more trusted than its two estimates. The interval
itself is `inference/differences.py`'s.
"""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.checks import Aggregate
from approxkl._core.rounding import short
from approxkl._core.text import listed
from approxkl.auditing.gate import UNITS
from approxkl.auditing.inspection import Examined, examine
from approxkl.auditing.result import warnings_of
from approxkl.auditing.verdict import Basis, Compared, Comparison, Detail
from approxkl.distributions.condensed import HEAD, Outcomes
from approxkl.inference.clusters import Labels, numbered
from approxkl.inference.differences import Side, clusters_needed, difference
from approxkl.inference.heads import Heads, with_heads
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import auto_interval, exact_mean
from approxkl.inference.sums import Sums
from approxkl.io.reading import read_rollouts
from approxkl.io.rollouts import Rollouts

_FATAL = ("misaligned", "not-logprobs")


def compare(
    first: Rollouts | str | os.PathLike[str],
    second: Rollouts | str | os.PathLike[str],
    *,
    aggregate: Aggregate = "token-mean",
    length: float | None = None,
    on_policy: bool = False,
) -> Comparison:
    """Estimate the second KL minus the first, and say which is larger.

    It is paired by prompt where the two share prompts. It uses the best that both hold: the exact
    KL, or else the top log-probs, or else the drawn tokens.

    Parameters
    ----------
    first, second
        `Rollouts`, as from `record`, or files for `read_rollouts`.
    aggregate, length, on_policy
        As for `audit`.

    Returns
    -------
    A `Comparison`: print it, or read its `value`, `interval` and `reliable`. Its `larger` is
    "first", "second" or None, and then `needed` says about how many prompts would settle it.

    Notes
    -----
    Prompts are matched by their text in recordings, and otherwise by their labels. The result's
    `paired` counts those that both sides have, and `same_tokens` says whether they score the same
    draws. It is not reliable if the audit finds a fault in either side. `needed` assumes the
    estimated difference, and a four in five chance of a verdict.

    Two sides are refused if they have different tokenizers; if one is misaligned, holds no
    log-probs, has an infinite KL or has one sequence; if only one holds sequences; or if only one
    has a reference.

    Examples
    --------
    >>> import approxkl as akl
    >>> real = akl.example_rollouts()
    >>> result = akl.compare(real, real)
    >>> result.value, result.larger, result.paired
    (0.0, None, 32)
    """
    both = [_rollouts(one) for one in (first, second)]
    found = [examine(one, aggregate, length, False, on_policy) for one in both]
    names = [one.origin.path for one in both]
    if not all(names) or names[0] == names[1]:
        names = ["the first", "the second"]
    elif os.path.dirname(names[0]) == os.path.dirname(names[1]):
        names = [os.path.basename(name) for name in names]
    basis = _basis(both, found)
    _refuse_unlike(both, found, names, basis)
    same_tokens = _have_same_tokens(both, found)
    prompts, unit, notes = _pairing(both, found, same_tokens)
    sides, details = zip(*map(_measure, both, found, prompts, names, [basis] * 2), strict=True)
    with np.errstate(all="ignore"):
        value, stderr, low, high = difference(details[0].side, details[1].side)

    reliable, warnings = math.isfinite(stderr), []
    for name, (audit, _, _) in zip(names, found, strict=True):
        said = {one.code: one.message for one in audit.findings if one.is_fault or basis != "exact"}
        if basis == "exact":
            reliable &= said.keys() <= {"padding"}
        elif not audit.recommended.reliable:
            reliable, said = False, said | warnings_of(audit)
            said.pop("few-clusters", None)
            if audit.lower_bound:
                least = short(audit.lower_bound.interval[0])
                notes.append(f"by kl_lower_bound, the KL of {name} is at least {least}")
        warnings += [f"in {name}, [{code}] {message}" for code, message in said.items()]
        notes += [f"in {name}, {note}" for note in audit.notes]
    larger: Literal["first", "second", None] = None
    needed = None
    if reliable and (low > 0 or high < 0):
        larger = "second" if low > 0 else "first"
    elif reliable:
        margin = value - low if value > 0 else high - value
        needed = clusters_needed(min(side.clusters for side in sides), abs(value), margin)
    return Comparison(
        value=value,
        stderr=stderr,
        interval=(low, high),
        reliable=reliable,
        larger=larger,
        needed=needed,
        first=sides[0],
        second=sides[1],
        basis=basis,
        paired=np.intersect1d(prompts[0], prompts[1]).size,
        same_tokens=same_tokens,
        unit=unit,
        aggregate=aggregate,
        warnings=tuple(warnings),
        notes=tuple(notes),
        details=details,
    )


def _rollouts(given: object) -> Rollouts:
    if isinstance(given, str | os.PathLike):
        return read_rollouts(Path(given))
    if not isinstance(given, Rollouts):
        raise ValueError(f"compare takes two Rollouts or files, not a {type(given).__name__}")
    return given


def _basis(both: list[Rollouts], found: list[Examined]) -> Basis:
    if all(one.exact_kl is not None for one in both):
        return "exact"
    have_heads = (
        not sums.is_weighted
        and (
            (audit.lower_bound and one.has_usable_heads)
            or (one.outcomes and one.tokens is not None)
        )
        for one, (audit, sums, _) in zip(both, found, strict=True)
    )
    return "heads" if all(have_heads) else "tokens"


def _refuse_unlike(
    both: list[Rollouts], found: list[Examined], names: list[str], basis: Basis
) -> None:
    def refuse(cause: str) -> None:
        raise ValueError(f"{listed(names)} cannot be compared: {cause}")

    for name, (audit, _, _) in zip(names, found, strict=True):
        for finding in audit.findings:
            if finding.code in _FATAL:
                refuse(f"{name} has the fault {finding.code}. {finding.message}")
        value = audit.exact[0] if audit.exact and basis == "exact" else audit.recommended.value
        if not math.isfinite(value):
            refuse(f"the KL of {name} is {value}")
        if audit.recommended.clusters == 1:
            refuse(f"{name} has one {UNITS[audit.recommended.unit]}, which gives no error bar")
    if both[0].mask.ndim != both[1].mask.ndim:
        refuse("one holds sequences, and the other single draws")
    if both[0].origin.has_reference != both[1].origin.has_reference:
        refuse("only one has a reference, and the other's KL is between two states of its policy")
    mine, theirs = map(_spellings, both)
    shared = mine.keys() & theirs.keys()
    unlike = sorted(token for token in shared if mine[token] != theirs[token])
    if len(unlike) > len(shared) / 2:
        refuse(
            f"token {unlike[0]} is {mine[unlike[0]]!r} in one and {theirs[unlike[0]]!r} in the "
            "other, and a KL for each token of two tokenizers is in two units"
        )


def _spellings(rollouts: Rollouts) -> dict[int, str]:
    if rollouts.tokens is None or rollouts.text is None:
        return {}
    pairs = zip(*(x[rollouts.mask].tolist() for x in (rollouts.tokens, rollouts.text)), strict=True)
    return {token: str(text).strip() for token, text in pairs if str(text).strip()}


def _have_same_tokens(both: list[Rollouts], found: list[Examined]) -> bool:
    if not np.array_equal(*(one.counted.sum(axis=-1) for one in found)):
        return False
    for name in ("logprob", "ref_logprob", "tokens", "text"):
        first, second = (getattr(one, name) for one in both)
        if first is None or second is None:
            continue
        if np.array_equal(first[found[0].counted], second[found[1].counted]):
            return True
    return False


def _pairing(
    both: list[Rollouts], found: list[Examined], same_tokens: bool
) -> tuple[list[Floats], str, list[str]]:
    """Number each counted row's cluster, alike on both sides. Also return the unit, and notes."""
    clusters = [one.sums.clusters for one in found]
    own = [np.arange(one.count) if one.cluster is None else one.cluster for one in clusters]
    coarser = int(clusters[1].count < clusters[0].count)
    unit = UNITS[clusters[coarser].unit]
    if same_tokens:
        return [own[coarser]] * 2, unit, []
    apart = [own[0], own[1] + clusters[0].count]
    if any(one.groups is None for one in both):
        return apart, unit, []
    have_texts = all(one.prompts is not None for one in both)
    labels = [one.prompts[one.groups] if have_texts else one.groups for one in both]
    every = numbered([Labels.of(x, len(one.mask)) for x, one in zip(labels, both, strict=True)])
    numbers = [
        rows[one.counted.reshape(rows.size, -1).any(axis=1)]
        for rows, one in zip(np.split(every, [len(both[0].mask)]), found, strict=True)
    ]
    if any(np.ptp(one) == 0 for one in numbers):  # one prompt, whose errors are by sequence
        return apart, "sequence", []
    if have_texts or not np.intersect1d(numbers[0], numbers[1]).size:
        return numbers, unit, []
    return numbers, unit, ["rows with the same label are taken to have the same prompt in both"]


def _measure(
    rollouts: Rollouts, found: Examined, prompts: Floats, name: str, basis: Basis
) -> tuple[Compared, Detail]:
    _, sums, counted = found
    clusters = replace(sums.clusters, cluster=np.unique(prompts, return_inverse=True)[1])
    if basis == "exact":
        values = rollouts.exact_kl[counted].astype(float)
        value, _, interval = exact_mean(clusters, values)
        side = Side(clusters, prompts, values, values)
    else:
        sums = Sums(sums.totals, clusters)
        if basis == "heads":
            heads = rollouts.heads(counted) or _heads_of_outcomes(rollouts, counted)
            sums, (k1, k3) = with_heads(sums, heads), heads.k1_and_k3()
        else:
            terms = Batch.of(rollouts.logprob, rollouts.ref_logprob, counted).terms
            k1, k3 = terms.k1, terms.k3
        best, share = auto_interval(sums), sums.coefficient
        value, interval = float(best.value), (float(best.low), float(best.high))
        values, quiet = (a + share * (b - a) for a, b in ((k1, k3), (sums.rows.k1, sums.rows.k3)))
        side = Side(clusters, prompts, sums.rows.k1, quiet)
    return Compared(name, value, interval, clusters.count), Detail(rollouts, counted, values, side)


def _heads_of_outcomes(rollouts: Rollouts, counted: Floats) -> Heads:
    """A recording lists q's likeliest tokens first."""
    assert rollouts.outcomes
    outcomes = Outcomes(*(array[counted] for array in rollouts.outcomes))
    in_head = (outcomes.tokens[:, :HEAD] == rollouts.tokens[counted][:, None]).any(axis=1)
    q, p = (side[counted].astype(float) for side in (rollouts.logprob, rollouts.ref_logprob))
    head, ref_head = outcomes.masses()[..., :HEAD]
    return Heads(q, p, head, ref_head, in_head)
