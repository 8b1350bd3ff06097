"""`kl_from_logits` tuned for jax: the formula, compiled, with a closed-form gradient.

With d = log p − log q, and e = d less its mean under q,

    ∂KL/∂logits = −q e,   ∂KL/∂ref_logits = p − q = q expm1(e − KL).

Autodiff finds the same, but XLA then stores seven arrays the size of the logits, and not three.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from approxkl._arrays import Array
from approxkl._kernels.accurate import probs_and_log_ratio, row_sums


@functools.cache
def compiled(formula: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Return `formula`, which is the KL of two sides' logits, with that gradient."""
    kl_of = jax.custom_jvp(lambda *sides: formula(*_opaque(sides)))

    def with_tangent(sides: tuple[Array, Array], moves: tuple[Array, Array]) -> tuple[Array, Array]:
        kl = kl_of(*sides)
        slopes = _slopes(kl[..., None], *probs_and_log_ratio(*_opaque(sides)))
        return kl, sum((slope * move).sum(-1) for slope, move in zip(slopes, moves, strict=True))

    kl_of.defjvp(with_tangent)
    return jax.jit(kl_of)  # type: ignore[no-any-return]


def _slopes(kl: Array, q: Array, p: Array, d: Array) -> list[Array]:
    """Return the gradients in logits and in ref_logits. An infinite KL has none."""
    is_near = (jnp.abs(d) < 1) & (kl < 1)
    d = jnp.where((jnp.abs(d) < math.inf) & (q > 0), d, 0.0)
    e = d - row_sums(q * d)[..., None]  # which takes out the normalisers' rounding too
    excess = jnp.expm1(jnp.where(is_near, e - kl, 0.0))
    slopes = -q * e, jnp.where(is_near, q * excess, p - q)
    return [jnp.where(kl == math.inf, 0.0, slope) for slope in slopes]


def _opaque(sides: tuple[Array, ...]) -> list[Array]:
    """Hide a constant from XLA, which would reorder its sums and undo the formula's two-sums.

    Each side is made to depend on both. jax 0.4 cannot transform its `optimization_barrier`.
    """
    is_lost = jnp.isnan(sides[0][..., :1]) | jnp.isnan(sides[1][..., :1])
    return [jnp.where(is_lost, math.nan, side) for side in sides]
