"""What the top log-probs add to the drawn tokens': a bound, a narrower interval, and a test.

Where both sides give some tokens' log-probs, their part of the KL is a sum, and the draw has to
speak only for the rest. k1 and k3 keep their means that way, so `auto` works on them unchanged.

And q's own list says how likely each kind of draw was. So it shows tokens that q did not draw, as
under greedy decoding or top-p, of which the two log-probs of the drawn token may hold no trace.

The interval's value and both its ends are raised to at least those of `kl_lower_bound`.
"""

from typing import NamedTuple

import numpy as np

from approxkl._arrays import Floats, is_sentinel
from approxkl.catalog.auto import BOUND, LARGEST_LOG_RATIO
from approxkl.inference.sums import Sums
from approxkl.top_k import kl_lower_bound, kl_top_k

_CUTS = (0.5, 0.8, 0.9, 0.95, 0.99)  # of top-p
_TILTS = np.array([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 8.0])  # of a draw's log-odds, either way
_SLACK, _TIES = 0.002, 0.05  # in a chance: for the rounding of log-probs, and for unlisted ties
_ENOUGH = 20  # draws from the tail, to show that it was not cut
_EVIDENCE = 100  # by Markov's inequality, true draws get so much in at most one batch of that many


class Heads(NamedTuple):
    """The counted tokens, laid end to end. A sentinel in a head is a log-prob that is not known."""

    logprob: Floats
    ref_logprob: Floats
    head_logprob: Floats
    head_ref_logprob: Floats
    in_head: Floats

    def is_shared(self) -> Floats:
        return np.asarray(~is_sentinel(self.head_logprob) & ~is_sentinel(self.head_ref_logprob))

    def lower_bounds(self) -> Floats:
        return np.asarray(kl_lower_bound(self.head_logprob, self.head_ref_logprob))

    def k1_and_k3(self) -> tuple[Floats, Floats]:
        """Return each with its part in the head summed exactly."""
        is_shared, fields = self.is_shared(), self._asdict()
        for name in ("head_logprob", "head_ref_logprob"):
            fields[name] = np.where(is_shared, fields[name], -np.inf)
        k1 = kl_top_k(**fields, estimator="k1")
        fields["ref_logprob"] = np.minimum(self.ref_logprob, self.logprob + LARGEST_LOG_RATIO)
        return k1, kl_top_k(**fields, estimator="k3")


def with_heads(sums: Sums, heads: Heads) -> Sums:
    """Return the sums of the same tokens, with the heads' k1 and k3 in place of the plain ones."""
    (k1, k3), lengths = heads.k1_and_k3(), sums.clusters.lengths
    starts = lengths.cumsum() - lengths
    rows = sums.rows._replace(
        k1=np.add.reduceat(k1, starts),
        k3=np.add.reduceat(k3, starts),
        bounded_k3=np.add.reduceat(k3.clip(max=BOUND), starts),
        largest_k1=np.maximum.reduceat(k1, starts).clip(0),
    )
    totals = sums.totals._replace(rows=rows, products=(k1 @ k1, k1 @ k3, k3 @ k3))
    return Sums(totals, sums.clusters, sums.empty_rows)


class Tally(NamedTuple):
    """How often one kind of token was drawn, and how often q would draw it."""

    kind: str
    drawn: int
    expected: float
    spread: float  # of that count


class DrawTest(NamedTuple):
    is_failed: bool
    oddest: Tally
    tail: Tally  # of the tokens outside the lists


@np.errstate(all="ignore")
def check_draws(logprob: Floats, head_logprob: Floats) -> DrawTest:
    """Test whether each token is a draw from the distribution whose head is beside it.

    Given its prefix, a draw falls outside some listed tokens with a known chance. Each tilt of that
    chance has a likelihood ratio whose mean is 1 under true draws, and so has the mean of them all.

    Tilting an event's chance π by θ in log-odds gives the ratio Π exp(θ·happened) / (1 − π + π exp
    θ). The events are a draw outside the likeliest token, outside the list, and beyond each cut of
    top-p.
    """
    from scipy import special

    head = -np.sort(-np.where(is_sentinel(head_logprob), -np.inf, head_logprob), axis=1)
    # A token that is not listed may tie with the last one, so that one says nothing.
    is_listed = head > np.min(head, axis=1, keepdims=True, where=head > -np.inf, initial=np.inf)
    slack = _SLACK
    if head.shape[1] == 1:  # unless it is all that there is
        is_listed, slack = head > -np.inf, _TIES
    q, is_drawn = np.exp(head), np.isclose(head, logprob[:, None], rtol=1e-6, atol=1e-7)
    before = q.cumsum(axis=1) - q
    is_new = np.diff(head, prepend=np.inf) < 0
    likelier = np.maximum.accumulate(before * is_new, axis=1)  # the same for tokens that tie
    kinds = {"other than the likeliest": likelier == 0, "outside the listed ones": is_listed}
    kinds |= {f"that top-p {cut:g} would cut": likelier < cut for cut in _CUTS}

    tallies, log_ratios = [], []
    for kind, is_inside in kinds.items():
        is_inside = is_inside & is_listed
        chance = (1 - (q * is_inside).sum(axis=1)).clip(0, 1)
        is_outside = ~(is_drawn & is_inside).any(axis=1)
        # A position counts only if the list reaches as far as this kind needs.
        counts = is_inside.any(axis=1)
        if kind.startswith("that top-p"):
            counts &= (is_inside != is_listed).any(axis=1)
        chance, drawn = chance[counts], int(is_outside[counts].sum())
        tallies.append(Tally(kind, drawn, chance.sum(), np.sqrt(chance @ (1 - chance))))
        log_ratios.append([_log_ratio(tilt, drawn, chance, slack) for tilt in (*_TILTS, *-_TILTS)])
    evidence = special.logsumexp(log_ratios) - np.log(np.size(log_ratios))
    oddest = tallies[int(np.max(log_ratios, axis=1).argmax())]
    return DrawTest(bool(evidence > np.log(_EVIDENCE)), oddest, tallies[1])


def _log_ratio(tilt: float, drawn: int, chance: Floats, slack: float) -> float:
    chance = (chance + np.sign(tilt) * slack).clip(0, 1)
    return float(tilt * drawn - np.log1p(chance * np.expm1(tilt)).sum())


def shows_whole_tail(heads: Heads) -> bool:
    """Tell whether tokens beyond the lists were drawn often, and about as often as q would."""
    tail = check_draws(heads.logprob, heads.head_logprob).tail
    return bool(tail.drawn >= _ENOUGH and tail.drawn > tail.expected - 2 * tail.spread)
