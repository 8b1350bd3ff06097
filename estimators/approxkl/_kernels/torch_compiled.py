"""`kl_from_logits` under `torch.compile`: `centred`'s value and gradient, for it to fuse.

Autograd finds the same gradient, but the compiler then stores arrays the size of the logits.
"""

from typing import Any

import torch
from torch import Tensor

from approxkl._kernels import centred


# Traced by Dynamo itself, the backward pass would lose its graph, and so its second derivative.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def kl_of_rows(
    logits: Tensor, ref_logits: Tensor, counted: Tensor, dtype: torch.dtype, temperature: float
) -> Tensor:
    sides = (side.to(dtype).expand(*counted.shape, -1) for side in (logits, ref_logits))
    return _Compiled.apply(*sides, counted, temperature)


class _Compiled(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, ref_logits: Tensor, counted: Tensor, temperature: float
    ) -> Tensor:
        ctx.temperature = temperature
        ctx.save_for_backward(logits, ref_logits, counted)
        return torch.where(counted, centred.kl(logits, ref_logits, temperature), 0.0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, ref_logits, counted = ctx.saved_tensors
        is_finite, slopes = centred.slopes(logits, ref_logits, ctx.temperature)
        upstream = torch.where(is_finite, upstream, 0.0)
        slopes = [torch.where(counted[..., None], one * upstream[..., None], 0.0) for one in slopes]
        return *slopes, None, None
