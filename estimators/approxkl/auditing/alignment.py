"""Whether two fields score the same tokens in the same order.

Each other way of pairing their values is tried. It wins only if it agrees clearly better than the
saved pairing and than chance, since two far distributions may agree worse than chance. Where the
pairing is searched for, the search sees the even positions and the verdict the odd ones. Values are
compared by their ranks, so that neither a few wild tokens nor a field's own scale decides.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from approxkl._arrays import Floats
from approxkl.auditing.findings import Finding

_QUANTILES = 2000  # from which ranks are read
_TOKENS = 200_000  # more would not change a verdict
_CLEAR = 4.0  # standard errors
_SHARE = 0.75  # of the difference that a better pairing may leave
_PROBES, _COLUMNS = 256, 256  # rows that look for their match, and on how many positions

# The ranks of the policy, and of the other field as saved and as it might be read; then, in words,
# how that is, and its likely cause.
_Pairing: TypeAlias = tuple[list[Floats], str, str]


class _Field:
    def __init__(self, values: Floats, counted: Floats) -> None:
        some = values[counted]
        quantiles, counts = np.unique(some[:: -(-some.size // _QUANTILES)], return_counts=True)
        self.values, self.quantiles = values, quantiles.clip(-1e30)
        self.ranks = (counts.cumsum() - counts / 2) / counts.sum()

    def __getitem__(self, index: Any) -> Floats:
        ranks: Floats = np.interp(self.values[index], self.quantiles, self.ranks)
        return np.nan_to_num(ranks, nan=0.5)


def misaligned(policy: Floats, other: Floats, counted: Floats, name: str) -> Finding | None:
    """`name` is the other field's role."""
    if not counted.any():
        return None
    policy, other, counted = np.atleast_2d(policy, other, counted)
    sides = _Field(policy, counted), _Field(other, counted)
    pairings = chain(_shifts(*sides, counted, name), _other_rows(*sides, counted, name))
    for (own, as_saved, as_moved), when, cause in pairings:
        if own.size < 8:
            continue
        by_chance = np.roll(as_moved, 3)  # mostly within a row, which keeps its level
        saved, moved, chance = (np.abs(own - x) for x in (as_saved, as_moved, by_chance))
        if _is_clearly_less(moved, saved) and _is_clearly_less(moved, chance):
            outcome = "no estimate means anything"
            if name == "sampler":
                outcome = "the sampler is not used"
            return Finding(
                "misaligned",
                f"A token's ranks under the policy and the {name} differ by {saved.mean():.0%} on "
                f"average as saved, but by only {moved.mean():.0%} when {when}. {cause} "
                f"Until then, {outcome}.",
            )
    return None


def _is_clearly_less(less: Floats, more: Floats) -> bool:
    gain = more - less
    is_sure = gain.mean() * math.sqrt(gain.size) > _CLEAR * gain.std()
    return bool(is_sure and less.mean() < _SHARE * more.mean())


def _shifts(policy: _Field, other: _Field, counted: Floats, name: str) -> Iterator[_Pairing]:
    some = np.s_[:: -(-counted.size // _TOKENS), :_TOKENS]
    mine, theirs, counted = policy[some], other[some], counted[some]
    both = counted[:, 1:] & counted[:, :-1]
    if not both.any():
        return
    earlier, later = np.s_[:, :-1], np.s_[:, 1:]
    is_odd = both.cumsum(axis=1) % 2 == 0
    for here, there, word in ((earlier, later, "later"), (later, earlier, "earlier")):
        sides, when = (mine[here], theirs[here], theirs[there]), f"is read one position {word}"
        saved, moved = (np.where(both, np.abs(sides[0] - side), 0) for side in sides[1:])
        # Each row may shift from the token on after which that gains most.
        gain = ((_SHARE * saved - moved) * ~is_odd)[:, ::-1].cumsum(axis=1)[:, ::-1]
        is_shifted = both & (np.arange(both.shape[1]) >= gain.argmax(axis=1)[:, None])
        is_shifted &= (gain.max(axis=1) > 0)[:, None] & (is_shifted.sum(axis=1) >= 8)[:, None]
        whole = (
            [side[both] for side in sides],
            f"the {name} {when}",
            "One of them was probably shifted twice, or not at all, when logits were matched to "
            "tokens. Gather both with logits[:, :-1] and tokens[:, 1:].",
        )
        part = (
            [side[is_shifted & is_odd] for side in sides],
            f"the {name} {when}, in some rows and from some token on",
            "Text may have been tokenised again, or a token dropped at a turn's end. Score the "
            "very ids that were sampled.",
        )
        yield from (whole, part) if is_shifted.sum() > both.sum() / 2 else (part, whole)


def _other_rows(policy: _Field, other: _Field, counted: Floats, name: str) -> Iterator[_Pairing]:
    rows = len(counted)
    if rows < 2 or counted.shape[1] < 4:
        return
    probes = np.unique(np.linspace(0, rows - 1, _PROBES).astype(int))
    width = max(4, min(_COLUMNS, 10 * _TOKENS // rows))
    columns = np.sort(np.argsort(-counted[probes].sum(axis=0), kind="stable")[:width])
    counted = counted[probes][:, columns]
    mine, theirs = policy[np.ix_(probes, columns)], other[:, columns]
    is_odd = counted.cumsum(axis=1) % 2 == 0
    squares, matches = theirs**2, probes.copy()
    for index, (row, seen) in enumerate(zip(probes, 1.0 * (counted & ~is_odd), strict=True)):
        # Squared distances to all rows are two matrix products.
        distance = squares @ seen - theirs @ (2 * seen * mine[index]) + seen @ mine[index] ** 2
        if distance.min() < distance[row] / 2:
            matches[index] = distance.argmin()
    judged = counted & is_odd & (matches != probes)[:, None]
    yield (
        [mine[judged], theirs[probes][judged], theirs[matches][judged]],
        f"rows are matched with other rows of the {name}",
        "Its rows are in another order, as after balancing or gathering across ranks. Sort both "
        "by one key.",
    )
