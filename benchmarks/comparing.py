"""How often `compare`, the gate and the test of the draws are wrong, on the real pairs.

A batch takes prompts at random, and two of each prompt's recorded completions, whose tokens are
drawn afresh. So the truth is the pair's own KL. An argument sets the number of batches in a cell.
"""

import functools
import itertools
import sys

import joblib
import numpy as np
import pandas as pd

import approxkl as akl
from approxkl.auditing.gate import gate
from approxkl.inference.differences import difference

NAMES = akl.real_pairs()["name"].tolist()
INPUTS = ("exact", "heads", "tokens")
PROMPTS, TOP = 48, 20


@functools.cache
def tables(name):
    """Return a pair's arrays of positions × outcomes, its heads, and each sequence's positions."""
    q, p = akl.real_pair(name)
    every = np.stack(np.indices(q.logprobs.shape), axis=-1)
    sides = q.logprob(every), p.logprob(every)
    with np.errstate(invalid="ignore"):
        exact = np.nansum(np.exp(q.logprobs) * (q.logprobs - p.logprobs), axis=1)
    listed = p.logprobs[:, : q.tokens.shape[1]]
    is_shared = listed[:, :TOP] >= np.sort(listed)[:, [-TOP]]  # each side lists its own top 20
    heads = q.logprobs[:, :TOP], np.where(is_shared, listed[:, :TOP], -9999.0)
    rows = np.full((2 * PROMPTS, np.bincount(q.sequence).max()), -1)
    rows[np.arange(rows.shape[1]) < np.bincount(q.sequence)[:, None]] = range(len(exact))
    return q.logprobs, sides, exact, heads, is_shared, rows


def kl_of(name):
    return tables(name)[2].mean()


def batch(name, prompts, kind, rng, sampler=np.exp, on_policy=True):
    """Return `Rollouts` that hold this kind of input. `sampler` turns log q into its chances."""
    masses, sides, exact, heads, is_shared, rows = tables(name)
    position = rows[2 * prompts.repeat(2) + rng.integers(2, size=2 * prompts.size)]
    sums = sampler(masses[position]).cumsum(axis=-1)
    drawn = (sums < sums[..., -1:] * rng.random((*position.shape, 1))).sum(axis=-1)
    more = {"exact_kl": exact[position]} if kind == "exact" else {}
    if kind == "heads":
        more = {"head_logprob": heads[0][position], "head_ref_logprob": heads[1][position]}
        more["in_head"] = (drawn < TOP) & is_shared[position, drawn.clip(max=TOP - 1)]
    logprobs, groups = (side[position, drawn] for side in sides), np.arange(prompts.size).repeat(2)
    return akl.Rollouts(*logprobs, position >= 0, groups=groups, on_policy=on_policy, **more)


def comparisons(size, kind, seed, names=NAMES):
    """Compare each pair with itself and with every other, on one choice of prompts."""
    rng = np.random.default_rng([size, seed])
    prompts, found, sides = rng.integers(PROMPTS, size=size), [], {}
    for name in names:
        result = akl.compare(*(batch(name, prompts, kind, rng) for _ in range(2)))
        assert result.basis == kind
        found.append(("false verdicts, paired", name, result.larger is not None))
        sides[name] = result.details[0].side
        other = batch(name, rng.integers(PROMPTS, size=size), kind, rng)
        apart = akl.compare(other, other).details[0].side
        _, _, low, high = difference(sides[name], apart._replace(prompts=apart.prompts + size))
        found.append(("false verdicts, unpaired", name, not low <= 0 <= high))
    for first, second in itertools.combinations(names, 2):
        _, _, low, high = difference(sides[first], sides[second])
        cell = f"{first} and {second}"
        found.append(("coverage", cell, low <= kl_of(second) - kl_of(first) <= high))
        found.append(("decided", cell, low > 0))
    return found


def gates(size, kind, seed):
    """Set the limit at the KL itself, where any verdict is wrong."""
    rng, found = np.random.default_rng([size, seed]), []
    for name in NAMES:
        rollouts = batch(name, rng.integers(PROMPTS, size=size), kind, rng, on_policy=False)
        audit = akl.audit(rollouts)
        verdict = gate(audit, kl_of(name)).verdict
        low, high = audit.exact_interval or audit.recommended.interval
        found += [(f"wrongly {one}", name, verdict == one) for one in ("below", "above")]
        found.append(("width over the KL", name, (high - low) / kl_of(name)))
        found.append(("unreliable", name, not audit.recommended.reliable))
    return found


def top_p(share, logprobs):
    """Cut the listed tokens as top-p does, and take what is left of `share` from the others."""
    q = np.exp(logprobs)
    head = q[..., :32] * (q[..., :32].cumsum(axis=-1) - q[..., :32] < share)
    rest = (share - head.sum(axis=-1, keepdims=True)).clip(0) / q[..., 32:].sum(-1, keepdims=True)
    return np.concatenate([head, np.nan_to_num(rest) * q[..., 32:]], axis=-1)


SAMPLERS = {
    "q itself": np.exp,
    "greedy": functools.partial(top_p, 1e-9),
    **{f"top-p {share}": functools.partial(top_p, share) for share in (0.9, 0.95, 0.99)},
}


def draws(size, sampler, seed):
    rng, found = np.random.default_rng([size, seed]), []
    for name in NAMES:
        prompts = rng.integers(PROMPTS, size=size)
        audit = akl.audit(batch(name, prompts, "heads", rng, SAMPLERS[sampler], on_policy=False))
        best, codes = audit.recommended, [finding.code for finding in audit.findings]
        is_missed = not best.interval[0] <= kl_of(name) <= best.interval[1]
        found.append(("not-drawn", name, "not-drawn" in codes))
        found.append(("missed while reliable", name, is_missed and best.reliable))
    return found


def report(study, sizes, kinds, count):
    """Print the lowest, median and highest cell of each measure."""
    for size, kind in itertools.product(sizes, kinds):
        jobs = (joblib.delayed(study)(size, kind, seed) for seed in range(count))
        rows = itertools.chain(*joblib.Parallel(-1, backend="multiprocessing")(jobs))
        table = pd.DataFrame(rows, columns=["measure", "cell", "value"]).astype({"value": float})
        for measure, cells in table.groupby(["measure", "cell"])["value"].mean().groupby(level=0):
            low, middle, high = cells.quantile([0, 0.5, 1])
            print(
                f"{size} prompts, {kind}, {measure}: {low:.3f} {middle:.3f} {high:.3f}", flush=True
            )


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    report(comparisons, [16], INPUTS, count)
    report(comparisons, [64], INPUTS, count // 2)
    report(gates, [16, 64], INPUTS, count // 2)
    report(draws, [16, 64], SAMPLERS, count // 10)
