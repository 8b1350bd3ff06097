"""k3 and a penalty's gradient, tuned for eager torch. `estimators` has the readable formulas.

Comparing and selecting cost several times as much as arithmetic there, so these avoid both where
they can. They read no value back from a GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor

from approxkl._arrays import may_exceed
from approxkl._kernels.numpy_k3 import SERIES, series_coefficients


class K3(torch.autograd.Function):  # type: ignore[misc]
    """Split d into c, which is within the series' reach, and the rest, t. Then

    k3(c + t) = k3(c) + expm1(c) expm1(t) + k3(t),

    where no term is negative, and the last two are exactly 0 if t is.
    """

    @staticmethod
    def forward(ctx: Any, log_ratio: Tensor) -> Tensor:
        ctx.save_for_backward(log_ratio)
        bound, degree = SERIES[log_ratio.element_size(), True]
        near = log_ratio.clamp(-bound, bound)
        highest, *others = series_coefficients(bound, degree)
        k3 = near * highest
        for coefficient in others:
            k3.add_(coefficient).mul_(near)
        k3.mul_(near)
        rest = (log_ratio - near).clamp_(max=1e4)  # which still gives inf, but never inf − inf
        grown = rest.expm1()
        return k3.addcmul_(near.add_(k3), grown).add_(grown.sub_(rest))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (log_ratio,) = ctx.saved_tensors
        is_flat = log_ratio == math.inf
        return (upstream * log_ratio.masked_fill(is_flat, 0.0).expm1()).masked_fill(is_flat, 0.0)


class WithSlope(torch.autograd.Function):  # type: ignore[misc]
    """Return `value` with the gradient `slope` in `logprob`, or 0 where either is not finite."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, slope: Tensor, logprob: Tensor) -> Tensor:
        ctx.save_for_backward(slope.add(logprob, alpha=0).nan_to_num_(0.0, 0.0, 0.0))  # 0 × inf
        return value.clone()  # an input that came back as it is could not be changed in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, Tensor]:
        (slope,) = ctx.saved_tensors
        if may_exceed(upstream.abs(), torch.finfo(upstream.dtype).max):
            upstream = torch.where(slope != 0, upstream, 0.0)  # a NaN must not reach padding
        return None, None, upstream * slope
