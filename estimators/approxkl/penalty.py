"""A KL penalty whose value and gradient are both those of KL(q‖p).

As a loss, k3 has the KL's value, but its gradient descends KL(p‖q). The gradient of KL(q‖p) is the
mean of k1 × ∇log q. So the penalty takes its value from k3, and its slope from k1.

That is wrong for reparameterised draws, whose gradient flows through the draw itself, so they are
refused. p does not depend on q's parameters, which can reach log p(x) only by moving x. The sign of
such draws is therefore that both log-probs carry a gradient from one source.
"""

import functools
import sys
from typing import Any

from approxkl._arrays import (
    Array,
    as_floats,
    as_mask,
    detach,
    may_exceed,
    namespace,
    nan_if_stray,
    quiet,
)
from approxkl._kernels import with_slope
from approxkl.estimators import k3_of, log_ratio_of

# Past this log-ratio q has all but dropped a token, and weight × k3 is p/sampler to every digit.
_DROPPED = 40

_REPARAMETERISED = (
    "logprob and ref_logprob carry gradients that seem to have one source, as for reparameterised "
    "draws (rsample), where kl_penalty's gradient would be wrong: use k1 or k3 for those. If your "
    "draws carry no gradient, pass ref_logprob.detach(), or jax.lax.stop_gradient(ref_logprob)"
)


def kl_penalty(
    logprob: Array,
    ref_logprob: Array,
    *,
    sampler_logprob: Array = None,
    mask: Array = None,
    clip: float | None = None,
) -> Array:
    """Return a loss term for each token, with k3's value and the gradient k1 × ∇log q.

    Its expected gradient is that of the **per-token** KL(q‖p), with the prefix held fixed. It is
    not the whole-sequence gradient, which also counts a token's effect on later prefixes. For
    that, pass each sequence's summed log-probs.

    Parameters
    ----------
    logprob, ref_logprob
        log q and log p of the drawn tokens. Only `logprob` receives a gradient. Reparameterised
        draws, as from `rsample`, are refused: `k1` and `k3` have the right gradient there.
    sampler_logprob
        The log-probs under which the tokens were drawn, if not q's. Value and gradient are then
        weighted by q/sampler, which is right provided that the sampler covers q.
    mask
        Booleans or 0/1. Where it is 0, the result and its gradient are exactly 0.
    clip
        A bound on the log-ratio. Beyond it the gradient keeps its size, and does not drop to 0.

    Returns
    -------
    A loss for each token, as an array of the inputs' library.

    Notes
    -----
    It raises an error if both log-probs carry a gradient from one source; in jax, as you
    differentiate. If they only share parameters, as in self-distillation, detach `ref_logprob`.
    `torch.compile` hides where a gradient comes from, so there it raises whenever both carry one. A
    reparameterised draw cannot be recognised if its `ref_logprob` is detached or constant, as a
    uniform's is: use `k1` then.

    It equals TRL's k3 × ratio, except at float32's extremes. At a log-ratio of 1e-4 it gives 5e-9
    where `exp(d) - d - 1` gives 0, and at 94 its gradient is finite where that one's is NaN. Up to
    TRL 1.17.1, `importance_sampling_level="sequence"` makes TRL's another penalty, whose weight is
    the geometric mean of a sequence's ratios.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.kl_penalty([-1.0, -2.0], [-1.5, -1.0]).round(3)
    array([0.107, 0.718])
    """
    sampler = logprob if sampler_logprob is None else sampler_logprob
    logprob, ref_logprob, sampler = as_floats(logprob, ref_logprob, sampler)
    xp = namespace(logprob)
    ref_logprob = _refuse_reparameterised(logprob, ref_logprob)
    fixed, ref_logprob, sampler = detach(logprob), detach(ref_logprob), detach(sampler)
    counted = None if mask is None else as_mask(mask, like=fixed)
    with quiet(xp):
        log_ratio = log_ratio_of(fixed, ref_logprob, counted, clip)
        value, slope = k3_of(log_ratio), -log_ratio
        if sampler_logprob is not None:
            weight = xp.exp(log_ratio_of(sampler, fixed, counted))
            value, slope = weight * value, weight * slope
            if clip is None and may_exceed(log_ratio, _DROPPED):
                value = xp.where(log_ratio > _DROPPED, xp.exp(ref_logprob - sampler), value)
        # Differentiating (q/sampler) × k3 gives the same gradient, but as a difference of terms
        # the size of r, which loses every digit when r is large.
        return nan_if_stray(with_slope(value, slope, logprob), mask)


def _refuse_reparameterised(logprob: Array, ref_logprob: Array) -> Array:
    """Return `ref_logprob`, to be used in its place: jax can refuse only as it differentiates."""
    library = namespace(logprob).__name__
    if library == "jax.numpy":
        return _jax_guard()(logprob, ref_logprob)
    if library == "torch" and _share_a_source(logprob, ref_logprob):
        raise ValueError(_REPARAMETERISED)
    return ref_logprob


def _share_a_source(first: Array, second: Array) -> bool:
    torch = sys.modules["torch"]
    if not torch.compiler.is_compiling():
        first, second = _outside_vmap(first), _outside_vmap(second)
        tangents = [torch.autograd.forward_ad.unpack_dual(side).tangent for side in (first, second)]
        if all(tangent is not None for tangent in tangents):
            return True
    if not (torch.is_grad_enabled() and first.requires_grad and second.requires_grad):
        return False
    # A compiler shows no graph, so there two gradients are taken to have one source.
    return torch.compiler.is_compiling() or not _ancestors(first).isdisjoint(_ancestors(second))


def _outside_vmap(tensor: Array) -> Array:
    """Within `vmap`, a tensor does not show that it carries a gradient."""
    functorch = sys.modules["torch"]._C._functorch
    while functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def _ancestors(tensor: Array) -> set[Any]:
    found, waiting = set(), [sys.modules["torch"].autograd.graph.get_gradient_edge(tensor).node]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found


@functools.cache
def _jax_guard() -> Any:
    jax = sys.modules["jax"]

    def with_tangent(sides: tuple[Array, Array], moves: tuple[Array, Array]) -> tuple[Array, Array]:
        if not any(isinstance(move, jax.custom_derivatives.SymbolicZero) for move in moves):
            raise ValueError(_REPARAMETERISED)
        return sides[1], jax.numpy.zeros_like(sides[1])

    guard = jax.custom_jvp(lambda logprob, ref_logprob: ref_logprob)
    guard.defjvp(with_tangent, symbolic_zeros=True)
    return guard
