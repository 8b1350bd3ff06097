"""A user's function of `(logprob, ref_logprob)`, or a recipe, as an `Estimator`.

A per-draw function is tried once on made-up draws. That shows which library it is written in, and
whether a draw's value depends on anything but that draw.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.catalog.built_in import Definition
from approxkl.catalog.estimator import Draws, Estimator, PerDraw
from approxkl.catalog.probes import MILD, WIDE, tried
from approxkl.catalog.recipes import Recipe
from approxkl.catalog.slopes import Slope


def per_batch(function: PerDraw) -> PerDraw:
    """Mark an estimator that needs a whole batch, such as one that divides by the mean of r.

    Parameters
    ----------
    function
        Of `(logprob, ref_logprob)`, as NumPy arrays of batches × draws. It reduces the last axis to
        one estimate.

    Returns
    -------
    The same function, marked. `simulate` and the studies then give it whole batches.

    Examples
    --------
    >>> import approxkl as akl
    >>> @akl.per_batch
    ... def floored(logprob, ref_logprob):
    ...     return akl.k1(logprob, ref_logprob).mean(axis=-1).clip(min=0)
    >>> q, p = akl.Normal(0, 1), akl.Normal(0.1, 1)
    >>> akl.simulate(q, p, samples=8, replicates=50, estimators=floored).negative_batches.item()
    0.0
    """

    @functools.wraps(function)
    def marked(*arguments: Array, **options: Array) -> Array:
        return function(*arguments, **options)

    marked.__dict__["approxkl_per_batch"] = True
    return marked


def is_per_batch(function: object) -> bool:
    # Looking through `func` lets functools.partial keep the mark.
    return bool(getattr(getattr(function, "func", function), "approxkl_per_batch", False))


def name_of(function: object) -> str:
    inner = getattr(function, "func", function)
    return str(getattr(inner, "__name__", None) or getattr(inner, "name", type(function).__name__))


def evaluate(function: PerDraw, logprob: Floats, ref_logprob: Floats) -> Floats:
    """Call a user's estimator on copies, so that it cannot change what the others see."""
    name, batched = name_of(function), is_per_batch(function)
    try:
        with np.errstate(all="ignore"):
            values = to_numpy(function(logprob.copy(), ref_logprob.copy())).astype(float)
    except Exception as error:
        raise ValueError(f"estimator {name} failed: {type(error).__name__}: {error}") from error
    expected = logprob.shape[:-1] if batched else logprob.shape
    if values.shape != expected:
        cure = (
            "reduce only the last axis"
            if batched
            else "mark it with @per_batch if it reduces the last axis"
        )
        raise ValueError(f"estimator {name} returned shape {values.shape}, not {expected}: {cure}")
    return values


def of_function(function: Callable[..., Array]) -> Definition:
    try:
        given = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # as for a NumPy ufunc
        given = []
    named = [one for one in given[2:] if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    required = [one.name for one in named if one.default is one.empty]

    def build(**parameters: float) -> Estimator:
        if missing := [name for name in required if name not in parameters]:
            raise ValueError(
                f"{name_of(function)} needs a value for {missing[0]!r}: vary it, or set a default"
            )
        bound = functools.partial(function, **parameters) if parameters else function
        if is_per_batch(function):
            return replace(_reading_logprobs(name_of(function), bound), per_batch=True)
        estimator = _reading_logprobs(name_of(function), _taking_numpy(bound))
        slope = Slope(estimator.name, bound, estimator.values)
        return _probed(replace(estimator, derivative=slope))

    takes_any = any(one.kind == one.VAR_KEYWORD for one in given)
    return Definition(build, None if takes_any else tuple(one.name for one in named))


def of_recipe(recipe: Recipe) -> Definition:
    def build(**parameters: Any) -> Estimator:
        one = replace(recipe, **parameters)
        exact, is_plain = replace(one, float32=False, form="stable"), not (one.clip or one.clamp)
        unrounded = Estimator(
            one.name,
            lambda draws: exact(0.0, draws.log_ratio),
            closed_form=one.estimator if is_plain else "",
            function=exact,
        )
        return replace(_reading_logprobs(one.name, one), unrounded=unrounded, recipe=one)

    return Definition(build, ("clip", "clamp"))


def _reading_logprobs(name: str, function: PerDraw) -> Estimator:
    def values(draws: Draws) -> Floats:
        assert draws.logprobs
        return evaluate(function, *draws.logprobs)

    return Estimator(name, values, reads="log-probs", function=function)


def _taking_numpy(function: PerDraw) -> PerDraw:
    """Wrap a function that takes only torch tensors, or only arrays with a batch axis."""
    torch = sys.modules.get("torch")
    if tried(function, np.array) is None:
        if torch is None or tried(function, torch.tensor) is None:
            return function
        convert = torch.from_numpy
    elif tried(function, np.ndarray.flatten) is None:
        convert = np.atleast_2d
    else:
        return function

    def wrapped(logprob: Floats, ref_logprob: Floats) -> Array:
        values = function(convert(logprob), convert(ref_logprob))
        return values[0] if np.shape(values) == (1, *logprob.shape) else values

    wrapped.__name__ = name_of(function)
    return wrapped


def _probed(estimator: Estimator) -> Estimator:
    """Refuse a function that looks across draws. Sums over outcomes would give it false moments."""
    for draws in (WIDE, WIDE.map(np.ravel), MILD, MILD.map(np.ravel)):
        try:
            whole = estimator.values(draws)
        except ValueError:  # it may take only one axis, or a narrow range; real draws will tell
            continue
        if not np.array_equal(whole, estimator.values(draws), equal_nan=True):
            return replace(estimator, is_random=True)
        # Alone, a few of the draws have other statistics: try the lowest, some small, the highest.
        for near in (-9, 0.01, 9):
            few = np.abs(draws.log_ratio - near).argsort(axis=None)[:5]
            part = functools.partial(np.take, indices=few[None] if whole.ndim == 2 else few)
            alone = estimator.values(draws.map(part))
            if not np.allclose(alone, part(whole), rtol=1e-5, atol=1e-6, equal_nan=True):
                raise ValueError(
                    f"estimator {estimator.name} gives a draw a value that depends on the other "
                    "draws: mark it with @per_batch, and return its mean over the last axis"
                )
        break
    return estimator
