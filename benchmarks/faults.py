"""Print how often the audit has a finding on healthy data, and how often it names a fault put in.

The tests run the same cases on fewer batches.
"""

import numpy as np
from scipy.special import log_softmax

import approxkl as akl

REAL = akl.example_rollouts()


def toy(rng, noise=0.3, shape=(64, 64), words=50, peak=3.0, top_p=None, engine=0.05):
    """Draw each token from a peaked table of its own. A `noise` of None makes p unrelated to q."""
    logits, other, third = rng.normal(size=(3, *shape, words))
    logits = peak * logits
    q = log_softmax(logits, -1)
    p = log_softmax(peak * other if noise is None else logits + noise * other, -1)
    sampler = log_softmax(logits + engine * third, -1)
    if top_p:
        ranked = -np.sort(-sampler)
        last = (np.exp(ranked).cumsum(-1) < top_p).sum(-1, keepdims=True)
        kept = sampler >= np.take_along_axis(ranked, last, -1)
        sampler = log_softmax(np.where(kept, sampler, -np.inf), -1)
    tokens = (sampler + rng.gumbel(size=sampler.shape)).argmax(-1)[..., None]
    sides = {"logprob": q, "ref_logprob": p, "sampler_logprob": sampler}
    drawn = {k: np.take_along_axis(v, tokens, -1)[..., 0].astype("f4") for k, v in sides.items()}
    return drawn | {"exact_kl": (np.exp(q) * (q - p)).sum(-1), "mask": np.ones(shape, bool)}


def real(rng, rows=None):
    """Take some of the bundled completions."""
    chosen = rng.choice(len(REAL.mask), rows or 2 ** rng.integers(1, 9), replace=False)
    names = "logprob", "ref_logprob", "exact_kl", "mask"
    return {name: getattr(REAL, name)[chosen] for name in names}


def drawn(q, p, rng, shape=(64, 64)):
    x = q.sample(shape, rng=rng)
    return {"logprob": q.logprob(x), "ref_logprob": p.logprob(x), "mask": np.ones(shape, bool)}


def truncated(rng):
    """Take a policy whose own log-probs are those after top-p, so that many are exactly 0."""
    arrays = toy(rng, noise=2, peak=6, top_p=0.8)
    return {"logprob": arrays["sampler_logprob"]} | {k: arrays[k] for k in ("ref_logprob", "mask")}


HEALTHY = {
    "real completions, 2 to 256 rows": real,
    "the same without their exact KL": lambda rng: real(rng) | {"exact_kl": None},
    "toy, near": lambda rng: toy(rng, noise=0.02),
    "toy": toy,
    "toy, far": lambda rng: toy(rng, noise=3),
    "toy, unrelated models": lambda rng: toy(rng, noise=None),
    "toy, 8 rows of 8, far": lambda rng: toy(rng, noise=3, shape=(8, 8)),
    "toy, stale sampler": lambda rng: toy(rng, engine=1),
    "toy, policy with top-p": truncated,
    "toy, nearly deterministic": lambda rng: toy(rng, noise=20, peak=100),
    "two tokens, opposite chances": lambda rng: drawn(
        akl.Categorical([0.8, 0.2]), akl.Categorical([0.2, 0.8]), rng
    ),
    "Gaussians, far": lambda rng: drawn(akl.Normal(0, 1), akl.Normal(3, 1), rng),
}


def filled(values, rng):
    values = values.copy()
    for row in values:
        row[(start := rng.integers(len(row) - 16)) : start + 16] = 0
    return values


def partly_shifted(values, rng):
    values = values.copy()
    for row in values[::2]:
        start = rng.integers(1, len(row) // 2)
        row[start:] = row[start - 1 : -1].copy()
    return values


def shifted(values, rng):
    return np.roll(values, 1, axis=1)


def permuted(values, rng):
    return rng.permutation(values)


# The field, what is done to it, and the finding that it should get.
FAULTS = {
    "0.0 on 16 tokens of each row, in the policy": ("logprob", filled, "placeholder"),
    "the same in the reference": ("ref_logprob", filled, "placeholder"),
    "the reference shifted": ("ref_logprob", shifted, "misaligned"),
    "half its rows shifted from some token on": ("ref_logprob", partly_shifted, "misaligned"),
    "its rows permuted": ("ref_logprob", permuted, "misaligned"),
    "the sampler constant": ("sampler_logprob", lambda values, _: 0 * values, "placeholder"),
    "the sampler shifted": ("sampler_logprob", shifted, "misaligned"),
    "its rows permuted too": ("sampler_logprob", permuted, "misaligned"),
}


def findings(arrays):
    return akl.audit(akl.Rollouts(**arrays)).findings


def is_named(fault, arrays, rng):
    field, spoil, code = FAULTS[fault]
    spoiled = arrays | {field: spoil(arrays[field], rng)}
    return code in [one.code for one in findings(spoiled)]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    print("| Healthy data, 300 batches | With a fault | With any finding |\n|:--|--:|--:|")
    for name, make in HEALTHY.items():
        found = [findings(make(rng)) for _ in range(300)]
        faults = sum(any(one.is_fault for one in batch) for batch in found)
        print(f"| {name} | {faults} | {sum(map(bool, found))} |", flush=True)
    print("\n| Fault, in 100 batches | Named, toy | Named, 64 real rows |\n|:--|--:|--:|")
    for name, (field, *_) in FAULTS.items():
        counts = [
            sum(is_named(name, make(rng), rng) for _ in range(100)) if field in make(rng) else ""
            for make in (toy, lambda rng: real(rng, 64))
        ]
        print(f"| {name} | {counts[0]} | {counts[1]} |", flush=True)
