"""k3, a penalty and a head's sums tuned for eager torch, each with its gradient in closed form.

Comparing and selecting cost several times as much as arithmetic there, so k3 and the penalty avoid
both where they can. They read no value back from a GPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from approxkl._arrays import Array, clipped, masked, may_exceed
from approxkl._kernels.centred import LOG2_E
from approxkl._kernels.for_numpy import SERIES, series_coefficients

Slopes: TypeAlias = list[Tensor | None]  # in each input; None where it is not needed

_REACH_IN_A_HEAD = 70  # of a log-ratio


def with_gradient(
    value: Tensor, inputs: Sequence[Tensor], backward: Callable[..., Slopes], kept: Sequence[Tensor]
) -> Tensor:
    """Make a new tensor a function of `inputs`, with the gradients `backward(upstream, *kept)`."""
    # In a list, `value` is no input. An input that came back could not be changed in place.
    return _Gradient.apply([value], backward, kept, *inputs)


class _Gradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, value: list[Tensor], backward: Any, kept: Sequence[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.rule = backward
        ctx.save_for_backward(*kept)
        return value[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.rule(upstream, *ctx.saved_tensors)


def k3(logprob: Tensor, ref_logprob: Tensor, mask: Array, clip: float | None) -> Tensor:
    return k3_of(clipped(masked(ref_logprob - logprob, mask), clip))


def k3_of(log_ratio: Tensor) -> Tensor:
    """Split d into c, which is within the series' reach, and the rest, t. Then

    k3(c + t) = k3(c) + expm1(c) expm1(t) + k3(t),

    where no term is negative, and the last two are exactly 0 if t is.
    """
    d = log_ratio.detach()
    bound, degree = SERIES[d.element_size()]
    near = d.clamp(-bound, bound)
    highest, *others = series_coefficients(bound, degree)
    value = near * highest
    for coefficient in others:
        value.add_(coefficient).mul_(near)
    value.mul_(near)
    rest = (d - near).clamp_(max=1e4)  # which still gives inf, but never inf − inf
    grown = rest.expm1()
    value.addcmul_(near.add_(value), grown).add_(grown.sub_(rest))
    return with_gradient(value, [log_ratio], _k3_backward, kept=[log_ratio])


def _k3_backward(upstream: Tensor, log_ratio: Tensor) -> Slopes:
    is_flat = log_ratio == math.inf
    return [(upstream * log_ratio.masked_fill(is_flat, 0.0).expm1()).masked_fill(is_flat, 0.0)]


def with_slope(value: Tensor, slope: Tensor, logprob: Tensor) -> Tensor:
    # 0 × logprob is NaN wherever logprob is not finite.
    slope = slope.add(logprob.detach(), alpha=0).nan_to_num_(0.0, 0.0, 0.0)
    return with_gradient(value, [logprob], _slope_backward, kept=[slope])


def _slope_backward(upstream: Tensor, slope: Tensor) -> Slopes:
    if may_exceed(upstream.abs(), torch.finfo(upstream.dtype).max):
        upstream = torch.where(slope != 0, upstream, 0.0)  # a NaN must not reach padding
    return [upstream * slope]


def head_sums(
    logprob: Tensor, ref_logprob: Tensor, counted: Tensor | None, has_squares: bool
) -> tuple[Tensor, Tensor, Tensor | None, Callable[..., Tensor]] | None:
    """Return what `_heads._by_formula` does; or None for infinities and one-sided sentinels."""
    sides, shape = [logprob, ref_logprob], logprob.shape
    is_plain = shape == ref_logprob.shape and (counted is None or counted.shape[:-1] == shape[:-1])
    if not (is_plain and logprob.numel()):
        return None
    q, d = logprob.detach().mul(LOG2_E).exp2_(), ref_logprob.detach() - logprob.detach()
    # Within this reach r fits float32, and a token with a sentinel has no mass on either side.
    squared, mass = d * d, q.sum(-1)
    if not (squared.max().item() < _REACH_IN_A_HEAD**2 and mass.max().item() < 1e6):
        return None
    squares = squared.sum(-1) if has_squares else None
    surplus = torch.expm1(d, out=squared).mul_(q)  # p − q
    gain, slope = surplus.sum(-1), d.mul_(q)
    k3 = (gain - slope.sum(-1)).clamp_(min=0)
    if counted is not None:
        for one in filter(torch.is_tensor, (k3, mass, gain, squares)):
            one.mul_(counted[..., 0])

    def k3_plus(term: Tensor, slopes: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        kept = [side.clone() if side.is_inference() else side for side in sides]
        backward = partial(_head_backward, slopes, [side.requires_grad for side in sides], counted)
        return with_gradient(k3 + term, sides, backward, [*kept, q, slope, surplus])

    return mass, mass + gain, squares, k3_plus


def _head_backward(
    slopes: Callable[..., tuple[Tensor, Tensor]],
    needed: list[bool],
    counted: Tensor | None,
    upstream: Tensor,
    *kept: Tensor,
) -> Slopes:
    """Σ q k3(d) has the slopes −q d in log q and p − q in log p. Q and P have −q and −p."""
    logprob, ref_logprob, q, slope, surplus = kept
    changes = [0.0, 0.0]
    if torch.is_grad_enabled():  # for a second derivative
        q, p = logprob.exp(), ref_logprob.exp()
        surplus, slope = p - q, q * (ref_logprob - logprob)
        changes = [(side.detach() - side).sum(-1) for side in (q, p)]
    of_tail, of_ref_tail = (one[..., None] for one in slopes(*changes))
    upstream = upstream[..., None] if counted is None else upstream[..., None].where(counted, 0.0)
    return [
        torch.addcmul(slope, q, of_tail) * -upstream if needed[0] else None,
        torch.addcmul(surplus, q + surplus, -of_ref_tail) * upstream if needed[1] else None,
    ]
