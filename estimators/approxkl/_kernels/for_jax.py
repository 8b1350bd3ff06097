"""`kl_from_logits` tuned for jax: `centred`'s value and gradient, compiled.

Autodiff finds the same gradient, but XLA then stores several arrays the size of the logits.
"""

import functools

import jax
import jax.numpy as jnp

from approxkl._arrays import Array, cast
from approxkl._kernels import centred


@functools.partial(jax.jit, static_argnums=(3, 4))
def kl_of_rows(
    logits: Array, ref_logits: Array, counted: Array | None, dtype: type, temperature: float
) -> Array:
    sides = [cast(side, dtype) for side in jnp.broadcast_arrays(logits, ref_logits)]
    if counted is not None:
        sides = [jnp.where(counted[..., None], side, 0.0) for side in sides]
    return _kl(*sides, temperature)


_kl = jax.custom_jvp(centred.kl, nondiff_argnums=(2,))


@_kl.defjvp  # type: ignore[untyped-decorator]
def _with_tangent(
    temperature: float, sides: tuple[Array, Array], moves: tuple[Array, Array]
) -> tuple[Array, Array]:
    is_finite, slopes = centred.slopes(*sides, temperature)
    tangent = sum((slope * move).sum(-1) for slope, move in zip(slopes, moves, strict=True))
    return _kl(*sides, temperature), jnp.where(is_finite, tangent, 0.0)
