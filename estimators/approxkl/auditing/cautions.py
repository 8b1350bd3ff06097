"""Findings that are no proof of a fault, but change how an estimate should be read."""

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.rounding import percent
from approxkl._core.text import plural
from approxkl.auditing.findings import Finding
from approxkl.inference.result import Estimate
from approxkl.inference.sample import Sample
from approxkl.inference.sentinels import is_sentinel
from approxkl.io.rollouts import Rollouts

TOP = 10  # tokens
# Under the heaviest tail that r can have, one token is this many times the next, or this many times
# the batch's size, in at most one batch of so many.
_APART = 300.0
_TAIL, _SHOWS_A_TAIL = 5.0, 500  # a tail takes r to so many times its mean, in so many tokens

# The doubts of an estimate that are findings, each in the words that an audit puts round it.
_FRAMES = {
    "negative-kl": "{}. The fields are chosen by --policy and --reference.",
    "heavy-tail": "Here {}. The exact KL from logits is free of that.",
    **dict.fromkeys(("ratio-mean", "low-precision", "weight-mean", "unequal-lengths"), "{}."),
}


def sentinels_in(rollouts: Rollouts) -> Floats:
    """Mark the counted positions that hold a stand-in for a log-prob."""
    marked = np.zeros_like(rollouts.mask)
    for side in (rollouts.logprob, rollouts.ref_logprob):
        marked |= is_sentinel(side)
        positive = side[(side > 1e-3) & rollouts.mask]
        if (positive == 1).all() and (side[rollouts.mask] < 0).any():
            marked |= side == 1  # padding that the mask missed
    return np.asarray(marked & rollouts.mask)


def without_them(clean: Sample) -> str:
    k1, k3 = clean.evidence.k1.value, clean.evidence.k3.value
    return f" Without them k1 is {k1:.4g} and k3 is {k3:.4g}."


def sentinel(rollouts: Rollouts, marked: Floats, without: str) -> Finding | None:
    if not marked.any():
        return None
    tokens = tuple(map(rollouts.describe_token, np.flatnonzero(marked)[:TOP].tolist()))
    return Finding(
        "sentinel",
        f"A stand-in for a log-prob is counted at {plural(marked.sum(), 'position')}.{without} "
        'Servers write such values for "not reported" or "impossible", and trainers for padding. '
        "Score those tokens again or mask them. If the reference truly bans them, the KL is "
        "infinite.",
        tokens,
    )


@np.errstate(all="ignore")
def largest(values: Floats) -> tuple[Floats, Floats]:
    """Return the places of the top tokens, largest first, and their running share of the sum."""
    top = np.argpartition(values, -min(TOP, values.size))[-TOP:]
    top = top[np.argsort(-values[top], kind="stable")]
    if np.isinf(values[top[0]]):
        return top, np.isinf(values[top]).cumsum() / np.isinf(values).sum()
    return top, np.nan_to_num(values[top].cumsum() / values.sum())


def spike(rollouts: Rollouts, counted: Floats, sample: Sample) -> Finding | None:
    if sample.evidence.is_mere_rounding:
        return None
    k3 = sample.terms.k3
    top, share = largest(k3)
    few = min(TOP - 1, max(1, k3.size // 100))
    if k3.size < 20:
        return None
    ranked = k3[top]
    stands_apart = ranked[:few] > _APART * np.minimum(ranked[1 : few + 1], k3.size)
    if not (ends := np.flatnonzero(stands_apart & (share[:few] >= 0.5))).size:
        return None
    top = top[: ends[-1] + 1]
    others = k3.copy()
    others[top] = 0
    return Finding(
        "spike",
        f"{plural(top.size, 'token')} of {k3.size:,} {'carries' if top.size == 1 else 'carry'} "
        f"{percent(share[top.size - 1])} of k3, which is "
        f"{sample.clusters.mean(others)[0]:.4g} from "
        "the rest. This is not broad drift. It may be a rare draw that the reference likes far "
        "more, or a token that was forced or scored wrongly. Look at each.",
        tuple(map(rollouts.describe_token, np.flatnonzero(counted)[top].tolist())),
    )


def of_doubts(estimate: Estimate, sample: Sample) -> dict[str, Finding]:
    """Return the findings among the doubts of the recommended estimate."""
    found = {}
    for code, warning in zip(estimate.codes, estimate.warnings, strict=True):
        if code in _FRAMES:
            message = _FRAMES[code].format(warning)
            found[code] = Finding(code, "T" + message[1:] if message[0] == "t" else message)
    if "ratio-mean" in found and _is_usual_deficit(sample):
        del found["ratio-mean"]
    return found


def _is_usual_deficit(sample: Sample) -> bool:
    """Tell whether r's mean is below 1 as it is in healthy data: for a tail not yet reached."""
    if sample.evidence.sums.ratio.total > 0:
        return False
    r = 1 + sample.terms.ratio
    has_no_tail = r.size >= _SHOWS_A_TAIL and r.max() < _TAIL * r.mean()
    return sample.evidence.on_policy or not has_no_tail
