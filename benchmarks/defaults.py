"""Print how `estimate` fares when it is given no option: no `groups`, and no `on_policy`.

The tests run the same cases on fewer batches.
"""

import numpy as np
from scipy import stats

import approxkl as akl

REAL = akl.example_rollouts()
PROMPTS = np.argsort(REAL.groups, kind="stable").reshape(32, 8)
TRUTH = (REAL.logprob - REAL.ref_logprob)[REAL.mask].mean(dtype=float)
BATCHES = 2000


def real(rng, prompts, sizes):
    """Draw prompts of the bundled sample, and then so many completions of each."""
    chosen = rng.integers(len(PROMPTS), size=prompts).repeat(sizes)
    rows = PROMPTS[chosen, rng.integers(8, size=chosen.size)]
    return {name: getattr(REAL, name)[rows] for name in ("logprob", "ref_logprob", "mask")}, TRUTH


def near(rng, prompts, sizes):
    """Give each prompt a Gaussian shift of its own, whose mean KL is 0.00125."""
    shifts = 0.05 * np.exp(0.2 * rng.normal(size=prompts) - 0.04).repeat(sizes)[:, None]
    x = rng.normal(size=(len(shifts), 48))
    return {"logprob": -(x**2) / 2, "ref_logprob": -((x - shifts) ** 2) / 2}, 0.00125


def holds(result, truth):
    return result.interval[0] <= truth <= result.interval[1]


def coverage(source, prompts, size, batches, rng):
    """A `size` of None draws 5 to 8 completions for each prompt, as after filtering."""
    draws = (source(rng, prompts, size or rng.integers(5, 9, prompts)) for _ in range(batches))
    return np.mean([holds(akl.estimate(**arrays), truth) for arrays, truth in draws])


def widening(source, rows, batches, rng):
    """Return the median width on independent rows, over that when they are said to be so."""
    draws = [source(rng, rows, 1)[0] for _ in range(batches)]
    guessed, told = (
        np.median([np.ptp(akl.estimate(**arrays, groups=groups).interval) for arrays in draws])
        for groups in (None, np.arange(rows))
    )
    return guessed / told


def heavy_tail(q, p, shape, batches, rng):
    """Return the shares of batches that cover, are unreliable, and miss while reliable."""
    truth, x = akl.kl(q, p), q.rvs((batches, *shape), random_state=rng)
    results = list(map(akl.estimate, q.logpdf(x), p.logpdf(x)))
    held, trusted = np.array([(holds(one, truth), one.reliable) for one in results]).T
    return held.mean(), (~trusted).mean(), (trusted & ~held).mean()


def false_alarms(source, prompts, batches, rng):
    draws = [source(rng, prompts, 8)[0] for _ in range(batches)]
    return [
        np.mean([not akl.estimate(**arrays, on_policy=told).reliable for arrays in draws])
        for told in (False, True)
    ]


def table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(map(str, columns))} |\n|:--|{'--:|' * len(columns)}")
    for name, cells in rows:
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def percents(shares):
    return [f"{share:.1%}" for share in shares]


if __name__ == "__main__":
    rng, counts = np.random.default_rng(0), (8, 32, 128)
    for source in (real, near):
        rows = [
            (size or "5 to 8", percents(coverage(source, n, size, BATCHES, rng) for n in counts))
            for size in (2, 4, 8, 16, None)
        ]
        table(f"Coverage, {source.__name__}: completions, by prompts", counts, rows)
        widths = [f"{widening(source, 2 * n, BATCHES, rng):.2f}" for n in counts]
        table("Independent rows", [2 * n for n in counts], [("median width", widths)])
        rows = [(n, percents(false_alarms(source, n, BATCHES, rng))) for n in counts]
        table("Unreliable: prompts of 8", ("by default", "with on_policy"), rows)
    for std in (1, 3**0.5):
        pair, shapes = (stats.t(3), stats.norm(0, std)), [(16,), (64,), (256,), (1024,), (8192,)]
        rows = [(s, percents(heavy_tail(*pair, s, BATCHES, rng))) for s in [*shapes, (8, 32)]]
        table(f"t(3) from N(0, {std**2:.0f})", ("covered", "unreliable", "silent misses"), rows)
