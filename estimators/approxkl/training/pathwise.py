"""Noticing reparameterised draws, whose gradient flows through the draw itself.

p does not depend on q's parameters, so they can reach log p(x) only by moving x. The sign of such
draws is therefore that both log-probs carry a gradient from one source.
"""

import functools
import sys
from typing import Any

from approxkl._arrays import Array, namespace

_MESSAGE = (
    "logprob and ref_logprob carry gradients that seem to have one source, as for reparameterised "
    "draws (rsample), where kl_penalty's gradient would be wrong: use k1 or k3 for those. If your "
    "draws carry no gradient, pass ref_logprob.detach(), or jax.lax.stop_gradient(ref_logprob)"
)


def refuse_pathwise(logprob: Array, ref_logprob: Array) -> Array:
    """Return `ref_logprob`, to be used in its place: jax can refuse only as it differentiates."""
    library = namespace(logprob).__name__
    if library == "jax.numpy":
        return _jax_guard()(logprob, ref_logprob)
    if library == "torch" and _share_a_source(logprob, ref_logprob):
        raise ValueError(_MESSAGE)
    return ref_logprob


def _share_a_source(*sides: Array) -> bool:
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling():  # which shows no graph
        return torch.is_grad_enabled() and all(side.requires_grad for side in sides)
    first, second = sides = tuple(map(_outside_vmap, sides))
    if all(torch.autograd.forward_ad.unpack_dual(side).tangent is not None for side in sides):
        return True
    has_graphs = torch.is_grad_enabled() and first.requires_grad and second.requires_grad
    return has_graphs and not _ancestors(first).isdisjoint(_ancestors(second))


def _outside_vmap(tensor: Array) -> Array:
    """Within `vmap`, a tensor does not show that it carries a gradient."""
    functorch = sys.modules["torch"]._C._functorch
    while functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def _ancestors(tensor: Array) -> set[Any]:
    found, waiting = set(), [sys.modules["torch"].autograd.graph.get_gradient_edge(tensor).node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found


@functools.cache
def _jax_guard() -> Any:
    jax = sys.modules["jax"]

    def with_tangent(sides: tuple[Array, Array], moves: tuple[Array, Array]) -> tuple[Array, Array]:
        if not any(isinstance(move, jax.custom_derivatives.SymbolicZero) for move in moves):
            raise ValueError(_MESSAGE)
        return sides[1], jax.numpy.zeros_like(sides[1])

    guard = jax.custom_jvp(lambda logprob, ref_logprob: ref_logprob)
    guard.defjvp(with_tangent, symbolic_zeros=True)
    return guard
