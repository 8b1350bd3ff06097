"""`kl_from_logits` tuned for eager torch, by the form in `centred`: in place, a few rows at a time.

The backward pass rebuilds q and e from the inputs and a few numbers for each row. No value chooses
a GPU's operations, so their number depends on the shape alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from approxkl._arrays import Floats, is_plain_torch
from approxkl._kernels.centred import (
    DEPTH,
    LOG2_E,
    Anchors,
    anchors_of,
    centre_of,
    kl_of,
    unless_nan,
)
from approxkl._kernels.for_numpy import Block, blocks_of
from approxkl._kernels.for_torch import Slopes, with_gradient

# Logits in a block, of which three copies are in use. Each core of a CPU wants its share in the
# cache; a GPU wants an operation to outlast its launch, and gets 88 MB of float32 to work in.
_CORE_BLOCK, _DEVICE_BLOCK = 5 << 16, 7 << 20

_MASKED, _COUNTED, _NAN = range(3)  # the kinds of row


def kl_of_rows(
    logits: Tensor,
    ref_logits: Tensor,
    counted: Tensor,
    dtype: torch.dtype,
    temperature: float,
    formula: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, bool]:
    """Return each row's KL, and whether any is NaN. `formula` gives second derivatives."""
    sides = [logits, ref_logits]
    if torch.is_grad_enabled() and (logits.requires_grad or ref_logits.requires_grad):
        # Autograd will not keep a tensor made in inference mode, since it cannot see it change.
        sides = [side.clone() if side.is_inference() else side for side in sides]
    sides = [side.expand(*counted.shape, -1) for side in sides]
    with torch.no_grad():
        top, ref_top = (_largest(side, dtype) for side in sides)
        anchors = anchors_of(top, ref_top, temperature)
        total, mean, k3_sum = _sums(sides, counted, anchors, temperature)
        kl = torch.where(counted, kl_of(k3_sum, mean, anchors, temperature)[..., 0], 0.0)
        kinds = _to_host(torch.where(kl.isnan(), _NAN, counted))  # the one wait for a GPU
        kept = [*sides, (counted & (kl != math.inf))[..., None], total, mean, *anchors]
    needed = [side.requires_grad for side in sides]
    backward = partial(_backward, formula, kinds != _MASKED, needed, temperature)
    return with_gradient(kl, sides, backward, kept), _NAN in kinds


def _largest(logits: Tensor, dtype: torch.dtype) -> Tensor:
    has_amax = logits.is_floating_point() and logits.itemsize > 1  # float8 and uint16 lack it
    return (logits if has_amax else logits.to(dtype)).amax(-1, keepdim=True).to(dtype)


def _sums(
    sides: Sequence[Tensor], counted: Tensor, anchors: Anchors, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's total weight, its mean gap, and Σ q k3(e)."""
    total, mean, k3_sum = anchors.top.new_zeros((3, *anchors.top.shape))
    # To read the mask on a GPU would be a second wait, so every row is worked there.
    wanted = _to_host(counted) if _is_on_host(counted) else np.ones(counted.shape, bool)
    for block, q, gap, spare in _weights_and_gaps(sides, wanted, anchors, temperature, floor=True):
        q.div_(torch.sum(q, -1, keepdim=True, out=total[block]))
        torch.sum(torch.mul(q, gap, out=spare), -1, keepdim=True, out=mean[block])
        terms = _scaled_k3(gap.sub_(centre_of(mean[block], temperature)), temperature, spare)
        torch.sum(terms.mul_(q), -1, keepdim=True, out=k3_sum[block])
    return total, mean, k3_sum / -temperature


def _weights_and_gaps(
    sides: Sequence[Tensor], wanted: Floats, anchors: Anchors, temperature: float, floor: bool
) -> Iterator[tuple[Block, Tensor, Tensor, Tensor]]:
    """Yield each wanted block, with q's weights, the gaps, and a spare array.

    With `floor`, the weights get one where q bans a token.
    """
    scale, depth = LOG2_E / temperature, DEPTH[anchors.top.itemsize] * temperature
    base, to_floor = anchors.top * -scale, anchors.top_gap + depth
    for block, (weight, spare, gap) in _blocks(sides[0], wanted, anchors.top.dtype):
        torch.sub(_read(sides[0][block], weight), anchors.logits[block], out=weight)
        torch.sub(_read(sides[1][block], spare), anchors.ref_logits[block], out=spare)
        torch.sub(spare, weight, out=gap).sub_(anchors.top_gap[block])
        if floor and not (_is_on_host(gap) and gap.amax() <= depth):  # a CPU can look first
            weight.clamp_(min=spare.sub_(to_floor[block]))
            gap.clamp_(max=depth).nan_to_num_(0.0, neginf=-math.inf)  # NaN if both ban the token
        yield block, torch.add(base[block], weight, alpha=scale, out=weight).exp2_(), gap, spare


def _scaled_k3(gap: Tensor, temperature: float, spare: Tensor) -> Tensor:
    """Turn T e into −T k3(e), in place. k3 is expm1(e) − e; or near 0, e²/2."""
    bound = math.sqrt(1.5 * torch.finfo(gap.dtype).eps) * temperature
    far = torch.hardshrink(gap, bound, out=spare)
    near = gap.sub_(far)  # of the two, one is 0
    torch.addcmul(far, near, near, value=-0.5 / temperature, out=gap)
    return gap.sub_(_expm1(far, temperature), alpha=temperature)


def _expm1(gap: Tensor, temperature: float) -> Tensor:
    return (gap if temperature == 1 else gap.div_(temperature)).expm1_()


def _backward(
    formula: Callable[[Tensor, Tensor], Tensor],
    wanted: Floats,
    needed: list[bool],
    temperature: float,
    upstream: Tensor,
    *kept: Tensor,
) -> Slopes:
    sides, (has_slope, total, mean), anchors = kept[:2], kept[2:5], Anchors(*kept[5:])
    if torch.is_grad_enabled() or not is_plain_torch(upstream):  # it has a graph, or a batch
        return _by_autograd(formula, sides, upstream, needed)
    start = torch.empty_like if wanted.all() else torch.zeros_like
    slope, ref_slope = (
        start(side, memory_format=torch.contiguous_format) if is_needed else None
        for side, is_needed in zip(sides, needed, strict=True)
    )
    scale = unless_nan(upstream[..., None] / (total * temperature), anchors).where(has_slope, 0.0)
    blocks = partial(_weights_and_gaps, sides, wanted, anchors, temperature)
    if slope is not None:
        for block, weight, gap, _ in blocks(floor=False):
            values = torch.sub(mean[block], gap, out=gap).mul_(weight)
            _write(values, scale[block] / temperature, out=slope[block])
    if ref_slope is not None:
        centre = centre_of(mean, temperature)
        for block, weight, gap, _ in blocks(floor=True):
            p_less_q = _expm1(gap.sub_(centre[block]), temperature).mul_(weight)
            excess = p_less_q.sum(-1, keepdim=True) / total[block]  # of p's sum over q's
            values = p_less_q.addcmul_(weight, excess, value=-1).div_(1 + excess)
            _write(values, scale[block], out=ref_slope[block])
    return [slope, ref_slope]


def _write(values: Tensor, scale: Tensor, out: Tensor) -> None:
    """Write part of a gradient. A NaN in `values` is 0 × inf, or in a row that `scale` decides."""
    values.nan_to_num_(0.0, 0.0, 0.0)
    if values.dtype == out.dtype:
        torch.mul(values, scale, out=out)
    else:  # for which a CPU would make a temporary
        out.copy_(values.mul_(scale))


def _by_autograd(
    formula: Callable[..., Tensor], sides: Sequence[Tensor], upstream: Tensor, needed: list[bool]
) -> Slopes:
    with torch.enable_grad():
        kl = formula(*sides)
    inputs = [side for side, is_needed in zip(sides, needed, strict=True) if is_needed]
    slopes = iter(torch.autograd.grad(kl, inputs, upstream, create_graph=torch.is_grad_enabled()))
    return [next(slopes) if is_needed else None for is_needed in needed]


def _read(values: Tensor, scratch: Tensor) -> Tensor:
    return values if values.dtype == scratch.dtype else scratch.copy_(values)


def _blocks(logits: Tensor, wanted: Floats, dtype: torch.dtype) -> Iterator[tuple[Block, Tensor]]:
    """Yield each block of rows that has a wanted one, with three arrays of its shape to work in."""
    size = _CORE_BLOCK * torch.get_num_threads() if _is_on_host(logits) else _DEVICE_BLOCK
    blocks = blocks_of(wanted.shape, max(1, int(min(size, _DEVICE_BLOCK) // logits.shape[-1])))
    scratch = logits.new_empty((3, logits[blocks[0]].numel()), dtype=dtype)
    for block in blocks:
        if wanted[block].any():
            shape = logits[block].shape
            yield block, scratch[:, : shape.numel()].view(3, *shape)


def _is_on_host(values: Tensor) -> bool:
    return bool(values.is_cpu)


def _to_host(values: Tensor) -> Floats:
    """A meta tensor has no values, so each of its rows is taken to count."""
    return np.full(values.shape, _COUNTED) if values.is_meta else np.asarray(values.cpu())
