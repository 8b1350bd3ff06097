"""`check_estimator`: does a user's function estimate KL(q‖p)?

Means are taken by enumeration over small categorical pairs, so nothing is sampled and no check
passes or fails by chance.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from approxkl._arrays import Floats, detach, to_numpy
from approxkl._core import checks, extras
from approxkl.catalog.estimator import PerDraw
from approxkl.catalog.recipes import Recipe
from approxkl.catalog.selection import EstimatorLike, as_estimator
from approxkl.training.gradients import PROBE, describe_gradient

# From close to far. A flipped ratio agrees to second order, so even the first must be lopsided.
_PAIRS = [
    ([0.8, 0.15, 0.05], [0.82, 0.125, 0.055]),
    ([0.8, 0.2], [0.6, 0.4]),
    ([0.8, 0.15, 0.05], [0.4, 0.3, 0.3]),
    ([0.05, 0.15, 0.3, 0.5], [0.2, 0.6, 0.15, 0.05]),
]
_ROUNDING = 1e-6  # the function may work in float32 inside
# Log-ratios beyond the usual clamps and clips, and beyond 88.7, where float32's exp overflows.
_FAR = np.outer([1, -1], [5, 12, 25, 60, 94, 200]).ravel().astype(np.float32)

_SLIPS: dict[str, Callable[[Floats], Floats]] = {
    "the ratio is flipped: r must be p/q, so the log-ratio is ref_logprob − logprob": lambda d: (
        np.expm1(-d) + d
    ),
    "a ratio is used where the log-ratio belongs": lambda d: np.expm1(np.exp(d)) - np.exp(d),
    "only the last term is in another base: use the natural log": lambda d: (
        np.expm1(d) - d / math.log(10)
    ),
}

Call = Callable[[Any, Any, type], Floats]


@dataclass(frozen=True)
class Check:
    """One finding of `check_estimator`."""

    name: str
    status: Literal["pass", "fail", "note"]  # a note is something to know that is no failure
    reason: str
    example: str  # a small input that shows it

    @property
    def passed(self) -> bool:
        return self.status != "fail"


@dataclass(frozen=True, repr=False)
class Conformance:
    """What `check_estimator` returns. It is true if no check failed."""

    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        ordered = sorted(self.checks, key=lambda check: check.passed)  # pytest shows only the start
        return "\n".join(f"{c.status} {c.name}: {c.reason} [{c.example}]" for c in ordered)


def check_estimator(
    function: EstimatorLike, *, library: Literal["numpy", "torch", "jax"] = "numpy"
) -> Conformance:
    """Check that an estimator is one of KL(q‖p), as in `assert check_estimator(mine).passed`.

    It passes if it is unbiased in nats where no clamp acts, or if it is k2. Negative values in
    float32, overflow, clamping and faults of the gradient are reported without failing.

    Parameters
    ----------
    function
        A function of `(logprob, ref_logprob)` with a value for each draw; or a recipe, or an
        estimator's name.
    library
        Whose arrays it takes. With "torch" or "jax", the checks also say what its gradient
        descends, and where at extreme ratios it is NaN or pushes q away from p.

    Returns
    -------
    A `Conformance`, whose `checks` each have a reason and an example.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.check_estimator(akl.k3).passed
    True
    >>> akl.check_estimator(lambda logprob, ref: akl.k3(ref, logprob)).checks[0].reason[:20]
    'the ratio is flipped'
    """
    library = checks.choice("library", library, ("numpy", "torch", "jax"))
    if not callable(function):
        named = as_estimator(function)
        named.require_per_draw("these checks")
        assert named.function
        return check_estimator(named.recipe or named.function, library=library)
    if isinstance(function, Recipe):
        function = _on_policy(function)
    module = (
        np if library == "numpy" else extras.require(library, extra=library, purpose="this check")
    )
    make = (
        module.numpy.array
        if library == "jax"
        else module.tensor
        if library == "torch"
        else np.array
    )

    def call(logprob: Any, ref_logprob: Any, dtype: type) -> Floats:
        # As one sequence of tokens, which suits functions written for either one or two axes.
        inputs: list[Floats] = [
            np.array(side, dtype)[None] for side in np.broadcast_arrays(logprob, ref_logprob)
        ]
        values = to_numpy(function(*map(make, inputs))).astype(float)
        if values.shape != inputs[0].shape:
            raise ValueError(
                f"it returned shape {values.shape} for inputs of shape {inputs[0].shape}"
            )
        return np.asarray(values[0])

    with np.errstate(all="ignore"):
        try:
            results = [_check_mean(call), *_check_ranges(call)]
        except Exception as error:
            reason = f"it must return one value for each draw: {type(error).__name__}: {error}"
            return Conformance(
                (Check("runs", "fail", reason, f"{library} arrays of shape (1, 3)"),)
            )
        if library != "numpy":
            results += _check_gradients(partial(_slope, function, module, make))
    return Conformance(tuple(results))


def _on_policy(recipe: Recipe) -> PerDraw:
    """Give a recipe its weight, which is 1 in value but may change the gradient."""
    return lambda logprob, ref: recipe(logprob, ref, sampler_logprob=detach(logprob))


def _with_log_ratio(log_ratio: Any) -> tuple[Any, Any]:
    return np.minimum(-log_ratio, 0), np.minimum(log_ratio, 0)


def _example(log_ratio: float, dtype: str) -> str:
    logprob, ref_logprob = _with_log_ratio(float(log_ratio))
    return f"logprob = {logprob:.9g}, ref_logprob = {ref_logprob:.9g}, {dtype}"


def _check_mean(call: Call) -> Check:
    is_k2, is_unbiased, shown = True, True, ("", "")
    for index, (q, p) in enumerate(map(np.array, _PAIRS)):
        d, values = np.log(p / q), call(np.log(q), np.log(p), np.float64)
        if index and (values == call(np.log(q), np.log(p) + d / 100, np.float64)).any():
            continue  # the function is flat here: a clamp acts
        mean, kl = q @ values, -q @ d
        is_k2 = is_k2 and np.allclose(values, d * d / 2, rtol=1e-5, atol=_ROUNDING / 10)
        is_unbiased = is_unbiased and abs(mean - kl) <= _ROUNDING * (1 + np.abs(values).max())
        shown = (
            f"its mean is {mean:.6g} and the KL is {kl:.6g}",
            f"q = {q.tolist()}, p = {p.tolist()}",
        )
        if not (is_k2 or is_unbiased):
            return Check("unbiased", "fail", f"{_diagnose(q, p, values)}: {shown[0]}", shown[1])
    if is_unbiased:
        return Check("unbiased", "pass", shown[0], shown[1])
    return Check(
        "unbiased", "note", f"it is k2, whose bias grows with the KL: {shown[0]}", shown[1]
    )


def _diagnose(q: Floats, p: Floats, values: Floats) -> str:
    d = np.log(p / q)
    for cause, slip in _SLIPS.items():
        if np.allclose(values, slip(d), rtol=1e-4, atol=_ROUNDING):
            return cause
    kl = -q @ d
    for cause, mean in {
        "the sign of the log term is wrong": -kl,
        "it is in bits, not nats": kl / math.log(2),
        "it uses base-10 logs, not nats": kl / math.log(10),
        "it estimates KL(p‖q)": p @ d,
        "the term −1 is missing": kl + 1,
        "the term r is missing": kl - 1,
        "the term −log r is missing": 0,
    }.items():
        if abs(q @ values - mean) <= 2 * _ROUNDING:
            return cause
    return "it is biased"


def _check_ranges(call: Call) -> Iterator[Check]:
    def at(log_ratio: Floats, dtype: type) -> Floats:
        return call(*_with_log_ratio(log_ratio), dtype)

    small = np.outer(np.geomspace(1e-2, 1e-6, 101), [-1, 1]).ravel().astype(np.float32)
    values = at(small, np.float32)
    if values[first := values.argmin()] < 0:
        cause = "as k1 is" if values[first] < -1e-5 else "through rounding"
        yield Check(
            "sign",
            "note",
            f"it can be negative, {cause}: {values[first]:.2g}",
            _example(small[first], "float32"),
        )
    else:
        yield Check(
            "sign", "pass", "it was never negative near r = 1", _example(small[100], "float32")
        )

    large = np.array([12.0, 50, 89, 200, -12, -200])
    overflow = Check(
        "overflow", "pass", "it stayed finite up to a log-ratio of ±200", _example(200, "float32")
    )
    for dtype in (np.float32, np.float16):
        try:
            broken = large[~np.isfinite(at(large, dtype))]
        except (TypeError, RuntimeError):  # a function need not take float16
            continue
        if broken.size:
            reason = f"it is not finite at a log-ratio of {broken[0]:g} in {dtype.__name__}"
            overflow = min(
                overflow,
                Check("overflow", "note", reason, _example(broken[0], dtype.__name__)),
                key=_is_pass,
            )
    yield overflow

    grid, flat_from = np.geomspace(0.05, 80, 2000), []
    for side in (grid, -grid):
        values = at(side, np.float64)
        if np.isfinite(values[-1]) and values[-1] == values[-20]:
            flat_from.append(side[np.flatnonzero(values != values[-1]).max(initial=-1) + 1])
    if flat_from:
        edges = " and ".join(f"{edge:.3g}" for edge in flat_from)
        reason = f"it is flat, and so biased, beyond a log-ratio of {edges}"
        yield Check(
            "clamp",
            "note",
            reason,
            _example(math.copysign(math.ceil(abs(flat_from[0])), flat_from[0]), "float64"),
        )
    else:
        yield Check(
            "clamp", "pass", "no clamp acts up to a log-ratio of ±80", _example(80, "float64")
        )


def _is_pass(check: Check) -> bool:
    return check.status == "pass"


def _slope(function: PerDraw, module: Any, make: Callable[[Floats], Any], *sides: Floats) -> Floats:
    logprob, ref_logprob = (make(side[None].copy()) for side in sides)
    if module.__name__ == "jax":
        slope = module.grad(lambda x: function(x, ref_logprob).sum())(logprob)
    else:
        with module.enable_grad():
            total = function(logprob.requires_grad_(), ref_logprob).sum()
            (slope,) = module.autograd.grad(total, logprob)
    return np.asarray(to_numpy(slope)[0])


def _check_gradients(slope_at: Callable[[Floats, Floats], Floats]) -> list[Check]:
    q, p = PROBE
    example = f"q = {q.probs.tolist()}, p = {p.probs.tolist()}"
    try:
        weighted = q.probs * slope_at(q.logprobs, p.logprobs)
        far = slope_at(*_with_log_ratio(_FAR))
    except (TypeError, RuntimeError) as error:
        reason = f"it has no gradient in logprob: {str(error).splitlines()[0]}"
        return [Check("gradient", "note", reason, example)]
    meaning = describe_gradient(weighted - q.probs * weighted.sum())
    status: Literal["pass", "note"] = "pass" if meaning == "descends KL(q‖p)" else "note"
    return [
        Check("gradient", status, f"as a loss, its gradient {meaning}", example),
        _check_far(far),
    ]


def _check_far(slope: Floats) -> Check:
    """Judge the slopes at `_FAR`. Descent moves q toward p only if they oppose the log-ratio."""
    found = []
    if (is_broken := ~np.isfinite(slope)).any():
        first = is_broken.argmax()
        kind = "NaN" if np.isnan(slope[first]) else "infinite"
        found.append((first, f"its gradient is {kind} at a log-ratio of {_FAR[first]:g}"))
    away = np.where(is_broken, 0, slope * np.sign(_FAR))
    if away[worst := away.argmax()] > _ROUNDING:
        where = f"{slope[worst]:+.3g} at a log-ratio of {_FAR[worst]:g}"
        found.append((worst, f"its slope is {where}, which pushes q away from p"))
    if not found:
        reason = "up to a log-ratio of ±200, its slope is finite and never pushes q away from p"
        return Check("extreme-gradient", "pass", reason, _example(200, "float32"))
    reason = "; and ".join(words for _, words in found)
    return Check("extreme-gradient", "note", reason, _example(_FAR[found[0][0]], "float32"))
