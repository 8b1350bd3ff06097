"""Each case gives contenders by name: approxkl, its peers, and perhaps a floor."""

import math
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.scipy.stats import norm
from peers import usual_in_torch

import approxkl as akl

Contenders = dict[str, Callable[[], object]]
Functions = dict[str, Callable[..., Any]]
DRAWS, VOCABULARY = 10**7, 151_936
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # of the rows that name torch
POSITIONS = {"cpu": 256, "cuda": 2048}[DEVICE]  # of torch's logits; a GPU needs more to be busy
PASSES = {"forward": False, "with backward": True}

jax.config.update("jax_enable_x64", True)  # each case names its type
jax.config.update("jax_platforms", "cpu")  # where NumPy, which it is timed against, runs


def k3(dtype: str, spread: float) -> Contenders:
    rng = np.random.default_rng(0)
    logprob = -rng.exponential(size=DRAWS).astype(dtype)
    sides = logprob, logprob + rng.normal(0, spread, DRAWS).astype(dtype)
    tensors, arrays = [torch.from_numpy(side) for side in sides], [jnp.asarray(s) for s in sides]

    def usual(xp: Any, logprob: Any, ref_logprob: Any) -> Any:
        d = ref_logprob - logprob
        return xp.exp(d) - d - 1

    compiled, jitted = torch.compile(lambda a, b: usual(torch, a, b)), jax.jit(partial(usual, jnp))
    return {
        "approxkl": lambda: akl.k3(*sides),
        "NumPy": lambda: usual(np, *sides),
        "torch": lambda: usual(torch, *tensors),
        "torch.compile": lambda: compiled(*tensors),
        "jax.jit": lambda: jitted(*arrays).block_until_ready(),
        "floor": lambda: sides[1] - sides[0],
    }


def _summaries(xp: Any, d: Any) -> list[Any]:
    """Return what a plain script prints: each estimator's mean, spread and share below zero."""
    estimates = -d, d * d / 2, xp.exp(d) - 1 - d
    return [(k.mean(), k.std(), (k < 0).sum() / DRAWS) for k in estimates]


def gaussian() -> Contenders:
    def in_torch() -> object:
        q, p = torch.distributions.Normal(0.0, 1.0), torch.distributions.Normal(1.0, 1.0)
        x = q.sample((DRAWS,))
        return _summaries(torch, p.log_prob(x) - q.log_prob(x))

    def in_jax(key: Any, dtype: Any) -> object:
        x = jax.random.normal(key, (DRAWS,), dtype)
        return _summaries(jnp, norm.logpdf(x, 1.0) - norm.logpdf(x))

    jitted, key = jax.jit(in_jax, static_argnums=1), jax.random.key(0)
    return {
        "approxkl": lambda: akl.simulate(akl.Normal(0, 1), akl.Normal(1, 1), samples=DRAWS, rng=0),
        "torch, float32": in_torch,
        "jax.jit, float32": lambda: jax.block_until_ready(jitted(key, jnp.float32)),
        "jax.jit, float64": lambda: jax.block_until_ready(jitted(key, jnp.float64)),
        "floor": lambda: np.random.default_rng(0).standard_normal(DRAWS),
    }


def categorical() -> Contenders:
    rng = np.random.default_rng(0)
    logits = -np.log(np.arange(1, 50_258))
    q, p = (akl.Categorical(logits=logits + s * rng.normal(size=logits.size)) for s in (0, 0.5))

    def by_choice() -> object:
        tokens = rng.choice(logits.size, DRAWS, p=q.probs)
        return _summaries(np, p.logprobs[tokens] - q.logprobs[tokens])

    return {"approxkl": lambda: akl.simulate(q, p, samples=DRAWS, rng=0), "rng.choice": by_choice}


def _logits() -> list[Any]:
    rng = np.random.default_rng(0)
    policy = 3 * rng.standard_normal((256, VOCABULARY), np.float32)
    return [policy, policy + 0.3 * rng.standard_normal(policy.shape, np.float32)]


def _on_device(array: Any) -> Any:
    return torch.from_numpy(array).to(DEVICE)


def _usual_in_float32(*sides: Any) -> Any:
    return usual_in_torch(*(side.float() for side in sides))


def _usual_in_jax(*sides: Any) -> Any:
    q, p = map(jax.nn.log_softmax, sides)
    return (jnp.exp(q) * (q - p)).sum(-1)


def _torch_calls(functions: Functions, sides: list[Any], backward: bool) -> Contenders:
    """Call each function, and perhaps take the gradient of its sum in the first argument."""
    sides[0].requires_grad_(backward)

    def call(function: Callable[..., Any]) -> object:
        result = function(*sides)
        return torch.autograd.grad(result.sum(), sides[0]) if backward else result

    return {name: partial(call, function) for name, function in functions.items()}


def logits_in_numpy() -> Contenders:
    sides = _logits()
    tensors, arrays = [torch.from_numpy(side) for side in sides], [jnp.asarray(s) for s in sides]
    jitted = jax.jit(_usual_in_jax)
    return {
        "approxkl": lambda: akl.kl_from_logits(*sides),
        "torch": lambda: usual_in_torch(*tensors),
        "jax.jit": lambda: jitted(*arrays).block_until_ready(),
    }


def logits_in_torch(dtype: str, backward: bool, compiled: bool, masked: bool = False) -> Contenders:
    torch.compiler.reset()
    sides = [_on_device(side).to(getattr(torch, dtype)) for side in _logits()]
    sides = [side.repeat(POSITIONS // len(side), 1) for side in sides]
    peers: Functions = {"torch": usual_in_torch}
    if dtype != "float32":  # in bfloat16 the usual formula has few right digits, so users cast
        peers["torch, cast to float32"] = _usual_in_float32
    fused = {name.replace("torch", "torch.compile"): torch.compile(f) for name, f in peers.items()}
    if compiled:
        functions = {"approxkl": torch.compile(akl.kl_from_logits, fullgraph=True), **fused}
    elif masked:
        mask = torch.arange(POSITIONS, device=DEVICE) % 64 < 32
        ours = partial(akl.kl_from_logits, mask=mask)
        functions = {"approxkl": ours, "approxkl without the mask": akl.kl_from_logits}
    else:
        functions = {
            "approxkl": akl.kl_from_logits,
            **peers,
            "torch.compile": fused["torch.compile"],
        }
    return _torch_calls(functions, sides, backward)


def _top_50(logits: Any, ban: float) -> Any:
    return logits.masked_fill(logits < logits.topk(50).values[:, -1:], ban)


UNUSUAL: Functions = {  # each gives the two sides and the temperature
    "q bans by −inf": lambda q, p: (_top_50(q, -math.inf), p, 1),
    "q bans by −1e9": lambda q, p: (_top_50(q, -1e9), p, 1),
    "p bans by −inf": lambda q, p: (q, _top_50(p, -math.inf), 1),
    "p bans by −1e9": lambda q, p: (q, _top_50(p, -1e9), 1),
    "a KL of 5e-10": lambda q, p: (q, q + 1e-4 * (p - q), 1),
    "temperature 0.7": lambda q, p: (q, p, 0.7),
}


def unusual_logits(change: Callable[..., Any]) -> Contenders:
    sides = [_on_device(side).repeat(POSITIONS // len(side), 1) for side in _logits()]
    *changed, temperature = change(*sides)
    ours = partial(akl.kl_from_logits, temperature=temperature)
    return _torch_calls({"approxkl": ours}, changed, backward=True) | _torch_calls(
        {"approxkl without": akl.kl_from_logits}, sides, backward=True
    )


def logits_in_jax(backward: bool, vocabulary: int = VOCABULARY) -> Contenders:
    sides = [jnp.asarray(side[:, :vocabulary]) for side in _logits()]

    def call(function: Callable[..., Any]) -> Callable[[], object]:
        jitted = jax.jit(jax.grad(lambda a, b: function(a, b).sum()) if backward else function)
        return lambda: jitted(*sides).block_until_ready()

    return {"approxkl": call(akl.kl_from_logits), "jax.jit": call(_usual_in_jax)}


def penalty(has_sampler: bool) -> Contenders:
    """Take the masked mean over 1,000 sequences in 1,000 places, with TRL's integer mask."""
    *sides, mask = map(_on_device, _padded(1000, "float32"))
    mask, noise = mask.long(), np.random.default_rng(1).normal(0, 0.01, mask.shape)
    sampler = sides[0] + _on_device(noise).float() if has_sampler else None

    def ours(logprob: Any, ref_logprob: Any) -> Any:
        kl = akl.kl_penalty(logprob, ref_logprob, sampler_logprob=sampler, mask=mask)
        return kl.sum() / mask.sum()

    def usual(logprob: Any, ref_logprob: Any) -> Any:
        ratio = (logprob - (logprob.detach() if sampler is None else sampler)).exp()
        kl = (ref_logprob - logprob).exp() - (ref_logprob - logprob) - 1
        return (kl * ratio * mask).sum() / mask.sum()

    return _torch_calls({"approxkl": ours, "k3 × ratio": usual}, sides, backward=True)


def heads(function: str) -> Contenders:
    """Take 8,192 positions with 20 tokens each, and go back through the sum."""
    rng = np.random.default_rng(0)
    logits = -np.sort(-3 * rng.standard_normal((8192, 200), np.float32))
    ref_logits = logits + 0.3 * rng.standard_normal(logits.shape, np.float32)
    q, p = (_on_device(side).log_softmax(-1) for side in (logits, ref_logits))
    drawn = torch.multinomial(q.exp(), 1, generator=torch.Generator(DEVICE).manual_seed(0))
    logprob, ref_logprob = q.gather(1, drawn)[:, 0].requires_grad_(), p.gather(1, drawn)[:, 0]
    in_head, ids = drawn[:, 0] < 20, torch.arange(20, device=DEVICE).repeat(8192, 1)

    def with_tail(head: Any, ref_head: Any) -> Any:
        lists = {"head_logprob": head, "head_ref_logprob": ref_head}
        return akl.kl_top_k(logprob, ref_logprob, **lists, in_head=in_head)

    ours: Functions = {
        "kl_top_k": with_tail,
        "kl_lower_bound": akl.kl_lower_bound,
        "kl_lower_bound by ids": partial(akl.kl_lower_bound, tokens=ids, ref_tokens=ids),
    }
    functions = {
        "approxkl": ours[function],
        "truncated sum": lambda a, b: (a.exp() * (a - b)).sum(-1),
    }
    once = _torch_calls(functions, [side[:, :20].contiguous() for side in (q, p)], backward=True)
    return {name: lambda call=call: [call() for _ in range(100)] for name, call in once.items()}


def _padded(sequences: int, dtype: str) -> tuple[Any, Any, Any]:
    """Return both log-probs and a mask, in 1,000 places of which about three quarters count."""
    rng = np.random.default_rng(0)
    logprob = -rng.exponential(size=(sequences, 1000)).astype(dtype)
    ref_logprob = logprob + rng.normal(-0.005, 0.1, logprob.shape).astype(dtype)
    return logprob, ref_logprob, np.arange(1000) < rng.integers(500, 1001, (sequences, 1))


def k3_with(dtype: str, mask_type: str | None, clip: float | None) -> Contenders:
    logprob, ref_logprob, counted = _padded(DRAWS // 1000, dtype)
    mask = None if mask_type is None else counted.astype(mask_type)

    def usual() -> object:
        d = ref_logprob - logprob if clip is None else np.clip(ref_logprob - logprob, -clip, clip)
        return np.exp(d) - d - 1 if mask is None else (np.exp(d) - d - 1) * mask

    return {"approxkl": lambda: akl.k3(logprob, ref_logprob, mask=mask, clip=clip), "NumPy": usual}


def estimate(library: str, dtype: str) -> Contenders:
    xp, convert = {"NumPy": (np, np.asarray), "torch": (torch, _on_device)}[library]
    logprob, ref_logprob, mask = map(convert, _padded(1000, dtype))

    def plain() -> object:
        d = ref_logprob - logprob
        return ((xp.exp(d) - d - 1) * mask).sum() / mask.sum()

    return {
        "approxkl": lambda: akl.estimate(logprob, ref_logprob, mask=mask),
        "plain masked mean of k3": plain,
    }


def start(*arguments: str) -> Contenders:
    def python(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    return {"approxkl": python(*arguments), "import numpy": python("-c", "import numpy")}


CASES: dict[str, Callable[[], Contenders]] = {
    **{
        f"k3, NumPy, {dtype}, spread {spread}": partial(k3, dtype, spread)
        for dtype in ("float32", "float64")
        for spread in (0.1, 1.0)
    },
    **{
        f"k3, NumPy, {dtype}, {name}": partial(k3_with, dtype, mask_type, clip)
        for dtype in ("float32", "float64")
        for name, mask_type, clip in (
            ("boolean mask", "bool", None),
            ("int64 mask", "int64", None),
            ("float mask", dtype, None),
            ("clip", None, 10),
        )
    },
    "kl_penalty, torch, float32": partial(penalty, False),
    "kl_penalty, torch, float32, with a sampler": partial(penalty, True),
    **{
        f"{name}, torch, float32, 100 calls": partial(heads, name)
        for name in ("kl_top_k", "kl_lower_bound", "kl_lower_bound by ids")
    },
    "kl_from_logits, NumPy, float32, forward": logits_in_numpy,
    **{
        f"kl_from_logits, {library}, {dtype}, {name}": partial(
            logits_in_torch, dtype, backward, compiled=library != "torch"
        )
        for library in ("torch", "torch.compile")
        for dtype in ("float32", "bfloat16")
        for name, backward in PASSES.items()
    },
    **{
        f"kl_from_logits, torch, float32, {name}, half masked": partial(
            logits_in_torch, "float32", backward, compiled=False, masked=True
        )
        for name, backward in PASSES.items()
    },
    **{
        f"kl_from_logits, torch, float32, with backward, {name}": partial(unusual_logits, change)
        for name, change in UNUSUAL.items()
    },
    **{
        f"kl_from_logits, jax.jit, float32, {name}": partial(logits_in_jax, backward)
        for name, backward in PASSES.items()
    },
    "kl_from_logits, jax.jit, float32, with backward, 50,257 tokens": partial(
        logits_in_jax, True, 50_257
    ),
    "simulate, NumPy, Gaussian": gaussian,
    "simulate, NumPy, categorical": categorical,
    **{
        f"estimate, {library}, {dtype}": partial(estimate, library, dtype)
        for library, dtype in (("NumPy", "float64"), ("NumPy", "float32"), ("torch", "float32"))
    },
    "import approxkl, with k3": partial(start, "-c", "from approxkl import k3"),
    "approxkl --help": partial(start, "-m", "approxkl", "--help"),
}
