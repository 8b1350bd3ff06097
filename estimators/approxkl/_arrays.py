"""One way to handle the arrays of NumPy, torch and jax. Neither of the last two is imported.

A formula calls `as_floats` on its arguments, and then computes with `xp = namespace(...)`, whose
functions have the same names in all three. This module holds the little that differs: gradients,
types, devices and masks.

Bad input is refused where its values are at hand. A traced array has none yet, and to read one on a
GPU would stall it, so there a bad value gives NaN instead.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # a NumPy, torch or jax array, or anything that NumPy can read as one
Floats: TypeAlias = NDArray[Any]

UNKNOWN = -9999.0  # the sentinel that we write, as OpenAI and vLLM do
HIGHEST_SENTINEL = -100  # the label that a loss ignores

# `make_fx` and selective checkpointing record each operation, so they need pure ones.
_RECORDERS = ("torch.fx.experimental.proxy_tensor", "torch.utils.checkpoint")
_HOLD: ContextVar[Callable[[Array], Array] | None] = ContextVar("hold", default=None)


def namespace(*arrays: Array) -> Any:
    """Return torch or jax.numpy if an argument belongs to it, and otherwise numpy."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    for array in arrays:
        if torch is not None and isinstance(array, torch.Tensor):
            return torch
        if jax is not None and isinstance(array, jax.Array):
            return jax.numpy
    return np


def _is_torch(*arrays: Array) -> bool:
    return bool(namespace(*arrays).__name__ == "torch")


def quiet(xp: Any) -> AbstractContextManager[Any]:
    """Silence NumPy about inf and NaN, which are documented results."""
    return np.errstate(all="ignore") if xp is np else nullcontext()


def detach(array: Array) -> Array:
    """Return the same values, without a gradient."""
    xp = namespace(array)
    if xp is np:
        hold = _HOLD.get()
        return array if hold is None else hold(array)
    return array.detach() if xp.__name__ == "torch" else sys.modules["jax"].lax.stop_gradient(array)


def replaying_detach(
    function: Callable[[Any], Floats], base: Any, others: list[Any]
) -> list[Floats]:
    """Call a NumPy function on each of `others`, while `detach` gives what it did on `base`.

    A numerical derivative then agrees with autograd's, as for `kl_penalty`.
    """
    held: list[Array] = []

    def record(array: Array) -> Array:
        held.append(array)
        return array

    def call(argument: Any, hold: Callable[[Array], Array]) -> Floats:
        context = copy_context()
        context.run(_HOLD.set, hold)
        return context.run(function, argument)

    call(base, record)
    return [call(other, partial(next, iter(held))) for other in others]


def cast(array: Array, dtype: Any) -> Array:
    if array.dtype == dtype:
        return array
    return array.to(dtype) if _is_torch(array) else array.astype(dtype)


def taken_along(array: Array, indices: Array) -> Array:
    """Index the last axis, with other indices for each row."""
    xp = namespace(array)
    return array.gather(-1, indices) if _is_torch(array) else xp.take_along_axis(array, indices, -1)


def is_traced(array: Array) -> bool:
    """Tell whether a compiler or `vmap` is tracing the array, so that it has no values to read."""
    xp = namespace(array)
    if xp.__name__ == "torch":
        if xp.compiler.is_compiling() or array.device.type == "meta":
            return True
        return bool(xp.func.debug_unwrap(array).ndim != array.ndim)  # vmap hides an axis
    return xp is not np and isinstance(array, sys.modules["jax"].core.Tracer)


def is_plain_torch(*arrays: Array) -> bool:
    """Tell whether these are ordinary tensors in eager torch, which the tuned kernels can take.

    Compilers, `torch.func`, forward-mode AD and subclasses get the formulas instead.
    """
    torch = namespace(*arrays)
    if torch.__name__ != "torch" or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    if any(type(mode).__module__ in _RECORDERS for mode in modes):
        return False
    return not torch._C._are_functorch_transforms_active() and all(
        type(array) in (torch.Tensor, torch.nn.Parameter)
        and not torch._C._functorch.is_legacy_batchedtensor(array)  # under `is_grads_batched`
        and torch.autograd.forward_ad.unpack_dual(array).tangent is None
        for array in arrays
    )


def may_exceed(array: Array, bound: float) -> bool:
    """Return False only if it is cheap to see that no value does, as for a tensor on the CPU."""
    is_cheap = is_plain_torch(array) and array.is_cpu and array.numel()
    return not (is_cheap and array.amax() <= bound)


def is_sentinel(values: Array) -> Array:
    """Tell which values are stand-ins such as −9999 or −1e10: very low, and round."""
    is_whole = values == namespace(values).floor(values)
    return (values == HIGHEST_SENTINEL) | ((values <= -999) & is_whole)


def to_numpy(values: Array) -> Floats:
    """Read anything as a NumPy array, off its device and without its gradient."""
    xp = namespace(values)
    if xp.__name__ == "torch":
        values = values.detach().cpu()
        return np.asarray(values.float() if values.dtype == xp.bfloat16 else values)
    if isinstance(values, np.ma.MaskedArray):
        raise ValueError("a NumPy masked array would lose its mask: pass its data and mask= apart")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError("rows have unequal lengths: pad them and pass a mask") from None
    if array.dtype.kind in "biuf" or array.dtype.name == "bfloat16":
        return array
    place = next((list(at) for at, value in np.ndenumerate(array) if value is None), None)
    if place:
        raise ValueError(
            f"expected real numbers, but the value at {place} is None, as servers write for a "
            "token that they did not score, such as a prompt's first: drop that position from "
            "every argument, or put 0 there and mask it"
        )
    raise ValueError(f"expected real numbers, not values of type {array.dtype}")


def as_arrays(*values: Array) -> list[Array]:
    """Put the arguments in one library, on one device. Arrays already there are not touched."""
    xp = namespace(*values)
    if xp is np:
        return [to_numpy(value) for value in values]
    if xp.__name__ != "torch":
        return [xp.asarray(value) for value in values]
    if all(isinstance(value, xp.Tensor) for value in values):
        return list(values)
    device = [value.device for value in values if isinstance(value, xp.Tensor)].pop()
    is_narrow = _are_narrow(values, values)

    def sent(value: Array) -> Array:
        tensor = xp.as_tensor(np.array(value), device="cpu")
        return (tensor.float() if is_narrow and tensor.is_floating_point() else tensor).to(device)

    return [value if isinstance(value, xp.Tensor) else sent(value) for value in values]


def working_type(values: tuple[Array, ...], arrays: list[Array]) -> Any:
    """Return float32 if each array that has a say is a float of at most 32 bits."""
    xp = namespace(*arrays)
    if _are_narrow(values, arrays):
        return xp.float32
    return xp.result_type(float) if xp.__name__ == "jax.numpy" else xp.float64


def _are_narrow(values: tuple[Array, ...], arrays: Sequence[Array]) -> bool:
    """Python numbers have no say. Floats on a device have it all: float64 may not exist there."""
    deciding = [
        one for one in values if _is_torch(one) and one.is_floating_point() and not one.is_cpu
    ]
    if not deciding:
        pairs = zip(values, arrays, strict=True)
        deciding = [array for value, array in pairs if type(value) not in (int, float)]
    types = [str(getattr(array, "dtype", "")) for array in deciding]
    return bool(types) and all(name.endswith(("float16", "float32", "f4", "f2")) for name in types)


def as_floats(*values: Array) -> list[Array]:
    """Return the arguments as arrays of one library and one type, float32 or float64."""
    arrays = as_arrays(*values)
    check_broadcast(*(array.shape for array in arrays))
    dtype = working_type(values, arrays)
    return [cast(array, dtype) for array in arrays]


def as_mask(mask: Array, *, like: Array, name: str = "mask") -> Array:
    """Return a mask as booleans, in the library of `like`. Nothing is read back from its device.

    A value other than 0 and 1 is refused if it is at hand. Otherwise it is left to `nan_if_stray`.
    """
    if _is_hidden(mask, like):
        booleans = _in_library(mask, like) != 0
    else:
        booleans = checked_booleans(to_numpy(mask), name)
    check_broadcast(like.shape, booleans.shape)
    return _beside(booleans, like)


def masked(values: Array, mask: Array) -> Array:
    """Return 0, with a gradient of 0, wherever the mask is 0."""
    if mask is None:
        return values
    return nan_if_stray(namespace(values).where(as_mask(mask, like=values), values, 0.0), mask)


def nan_if_stray(values: Array, mask: Array) -> Array:
    """Put NaN in `values` and their gradient where a mask that went unchecked is not 0 or 1."""
    if mask is None or not _is_hidden(mask, values):
        return values
    mask, xp = _in_library(mask, values), namespace(values)
    if str(mask.dtype).endswith("bool"):
        return values
    is_sound = _beside((mask == 0) | (mask == 1), values)
    return values * cast(xp.where(is_sound, 1.0, math.nan), values.dtype)


def _is_hidden(mask: Array, like: Array) -> bool:
    """Tell whether a mask is traced, or is on a device that a check would have to wait for."""
    xp = namespace(like)
    if xp.__name__ == "torch" and xp.compiler.is_compiling():  # which traces NumPy too
        return True
    if xp is np or namespace(mask) is not xp:
        return False
    if xp.__name__ == "torch":
        return not (mask.is_cpu and is_plain_torch(mask))
    return is_traced(mask) or any(device.platform != "cpu" for device in mask.devices())


def is_at_hand(array: Array) -> bool:
    """Tell whether its values can be read now, and without waiting for a device."""
    return not _is_hidden(array, array)


def _in_library(values: Array, like: Array) -> Array:
    xp = namespace(like)
    return xp.as_tensor(values) if xp.__name__ == "torch" else xp.asarray(values)


def _beside(values: Array, like: Array) -> Array:
    """Put values in the library of `like`, and on its device."""
    values = _in_library(values, like)
    return values.to(like.device) if _is_torch(like) else values


def checked_booleans(mask: Floats, name: str = "mask") -> Floats:
    if mask.dtype == bool:
        return mask.copy()
    booleans: Floats = mask != 0
    is_stray = booleans & (mask != 1)
    if is_stray.any():
        raise ValueError(
            f"{name} must hold only booleans, 0 or 1, but it holds {mask[is_stray][0]}: pass a "
            "comparison, such as labels != -100, or additive_mask == 0"
        )
    return booleans


def clipped(values: Array, clip: Array) -> Array:
    """Bound the values by ±clip, which may be None, or traced."""
    if clip is None:
        return values
    if not is_traced(clip):
        check_clip(clip)
        return namespace(values).clip(values, -float(clip), float(clip))
    values, clip = as_arrays(values, detach(clip))
    xp, clip = namespace(clip), cast(clip, values.dtype)
    clip = xp.where(clip > 0, clip, math.nan)
    return xp.clip(values, -clip, clip)


def check_clip(clip: float | None) -> None:
    if clip is not None and (isinstance(clip, bool) or not clip > 0):
        raise ValueError(f"clip must be a positive bound on the log-ratio, or None, not {clip}")


def check_broadcast(*shapes: tuple[int, ...]) -> None:
    """Refuse shapes that do not match, and two that each stretch the other."""
    for index, first in enumerate(shapes):
        for second in shapes[index + 1 :]:
            if first == second:
                continue
            axes = list(zip((1,) * len(second) + first, (1,) * len(first) + second, strict=True))
            if any(a != b and a != 1 and b != 1 for a, b in axes):
                raise ValueError(f"shapes {tuple(first)} and {tuple(second)} do not match")
            if any(a == 1 and b > 1 for a, b in axes) and any(b == 1 and a > 1 for a, b in axes):
                raise ValueError(
                    f"shapes {tuple(first)} and {tuple(second)} would pair each value with every "
                    "other: squeeze the stray axis, or if that is meant, broadcast them first"
                )
