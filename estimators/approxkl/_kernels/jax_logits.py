"""`kl_from_logits` tuned for jax: the readable formula, compiled, with a closed-form gradient.

With d = log p − log q, and e = d less its mean under q,

    ∂KL/∂logits = −q e,   ∂KL/∂ref_logits = p − q = q expm1(e − KL).

Autodiff finds the same, but XLA then stores seven arrays the size of the logits, and not three.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from approxkl._arrays import Array

_RUN = 128  # terms that float32 may add one by one without losing a digit that matters


@functools.cache
def tuned(formula: Callable[..., Array], compare: Callable[..., Any]) -> Any:
    """Return `formula`, a function of both sides' logits, tuned. `compare` gives q, p and d."""

    def kl(logits: Array, ref_logits: Array) -> Array:
        return formula(*_opaque((logits, ref_logits)), total=_total)

    def with_tangent(sides: tuple[Array, Array], moves: tuple[Array, Array]) -> tuple[Array, Array]:
        value, (q, p, d) = with_rule(*sides), compare(*_opaque(sides), _total)
        is_flat, is_near = value[..., None] == math.inf, (jnp.abs(d) < 1) & (value[..., None] < 1)
        d = jnp.where((jnp.abs(d) < math.inf) & (q > 0), d, 0.0)
        e = d - _total(q * d)[..., None]  # which takes out the normalisers' rounding too
        excess = jnp.expm1(jnp.where(is_near, e - value[..., None], 0.0))
        slopes = -q * e, jnp.where(is_near, q * excess, p - q)
        parts = (jnp.where(is_flat, 0.0, s) * move for s, move in zip(slopes, moves, strict=True))
        return value, sum(part.sum(-1) for part in parts)

    with_rule = jax.custom_jvp(kl)
    with_rule.defjvp(with_tangent)
    return jax.jit(with_rule)


def _opaque(sides: tuple[Array, Array]) -> list[Array]:
    """Hide a constant from XLA, which would reorder its sums and undo the formula's two-sums.

    Each side is made to depend on both. jax 0.4 cannot transform its `optimization_barrier`.
    """
    is_lost = jnp.isnan(sides[0][..., :1]) | jnp.isnan(sides[1][..., :1])
    return [jnp.where(is_lost, math.nan, side) for side in sides]


def _total(values: Array) -> Array:
    """Sum over the last axis. On a CPU, XLA fuses the work before a product, but not a sum."""
    is_symbolic = not isinstance(values.shape[-1], int)  # as under `jax.export`
    if is_symbolic or jax.default_backend() != "cpu":
        return values.sum(-1)
    whole = values.shape[-1] - values.shape[-1] % _RUN
    runs = values[..., :whole].reshape(*values.shape[:-1], whole // _RUN, _RUN)
    sums = jnp.matmul(runs, jnp.ones(_RUN, values.dtype), precision="highest")
    return sums.sum(-1) + values[..., whole:].sum(-1)
