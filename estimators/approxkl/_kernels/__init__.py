"""The tuned paths that stand behind the formulas, and the choice between them.

A *kernel* computes what a formula does, in a way that suits one library. NumPy and eager torch run
one operation at a time, so their kernels work in place, on blocks that fit the cache. A compiler
does that itself, so jax and `torch.compile` run the formulas as they are written, but for the KL
from logits, which they get in the form of `centred`.

`tests/test_tuned.py` and `tests/test_bans.py` hold each kernel to its formula.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from approxkl._arrays import Array, as_floats, cast, detach, is_plain_torch, is_traced, namespace
from approxkl._kernels import for_numpy

Formula = TypeVar("Formula", bound=Callable[..., Array])


def kernels_for(*arrays: Array) -> ModuleType | None:
    """Return the module whose kernels can take these arrays, or None if only a formula can."""
    if namespace(*arrays) is np:
        return for_numpy
    if is_plain_torch(*arrays):
        from approxkl._kernels import for_torch

        return for_torch
    return None


def tuned_k3(formula: Formula) -> Formula:
    """Put the kernels behind `k3`. They take the log-probs, so NumPy can subtract by blocks."""

    def k3(
        logprob: Array, ref_logprob: Array, *, mask: Array = None, clip: float | None = None
    ) -> Array:
        sides = as_floats(logprob, ref_logprob)
        kernels = kernels_for(*sides)
        if kernels is None or is_traced(clip):
            return formula(*sides, mask=mask, clip=clip)
        return kernels.k3(*sides, mask, clip)

    return functools.update_wrapper(k3, formula)  # type: ignore[return-value]


def tuned_kl(
    formula: Callable[[Array, Array, float], Array],
    logits: Array,
    ref_logits: Array,
    counted: Array,
    dtype: Any,
    temperature: float,
    has_mask: bool,
) -> tuple[Array, bool]:
    """Return the formula's KL in each counted row, and whether any is known to be NaN."""
    xp = namespace(logits)

    def by_formula(*sides: Array) -> Array:
        sides = tuple(cast(side, dtype) for side in sides)
        if has_mask:
            sides = tuple(xp.where(counted[..., None], side, 0.0) for side in sides)
        return formula(sides[0], sides[1], temperature)

    if xp is np:
        from approxkl._kernels import numpy_logits

        kl = numpy_logits.kl_of_rows(logits, ref_logits, counted, dtype, temperature)
    elif xp.__name__ == "jax.numpy":
        from approxkl._kernels import for_jax

        kl = for_jax.kl_of_rows(
            logits, ref_logits, counted if has_mask else None, dtype, temperature
        )
    elif is_plain_torch(logits, ref_logits, counted):
        from approxkl._kernels import torch_logits

        return torch_logits.kl_of_rows(logits, ref_logits, counted, dtype, temperature, by_formula)
    elif _is_plainly_compiled(xp):
        from approxkl._kernels import torch_compiled

        kl = torch_compiled.kl_of_rows(logits, ref_logits, counted, dtype, temperature)
    else:
        kl = by_formula(logits, ref_logits)
    return kl, not is_traced(kl) and bool(xp.isnan(kl).any())


def _is_plainly_compiled(torch: Any) -> bool:
    """Tell whether `torch.compile` is tracing, and no transform needs more than `backward`."""
    # Under torch 2.10's compiler, `is_exporting()` is always true.
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return bool(is_compiled and not is_dual and not torch._C._are_functorch_transforms_active())


def tuned_head_sums(logprob: Array, ref_logprob: Array, counted: Array, has_squares: bool) -> Any:
    """Return `for_torch.head_sums` on a CPU, where it may look at the values; or else None."""
    if not (is_plain_torch(logprob, ref_logprob) and logprob.is_cpu):
        return None
    from approxkl._kernels import for_torch

    return for_torch.head_sums(logprob, ref_logprob, counted, has_squares)


def with_slope(value: Array, slope: Array, logprob: Array) -> Array:
    """Return `value` with the gradient `slope` in `logprob`, or 0 where either is not finite."""
    if is_plain_torch(value, logprob):
        from approxkl._kernels import for_torch

        return for_torch.with_slope(value, slope, logprob)
    xp, fixed = namespace(logprob), detach(logprob)
    has_slope = xp.isfinite(fixed) & xp.isfinite(slope) & (slope != 0)
    score = xp.where(has_slope, logprob - fixed, 0.0)  # which is 0 in value
    return value + xp.where(has_slope, slope, 0.0) * score
