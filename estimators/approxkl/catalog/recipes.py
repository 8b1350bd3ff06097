"""A KL term in training, as data. A recipe keeps its framework's flaws."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from approxkl._arrays import (
    Array,
    as_arrays,
    as_mask,
    cast,
    check_broadcast,
    detach,
    namespace,
    nan_if_stray,
    quiet,
    working_type,
)
from approxkl._core import checks
from approxkl._core.options import AGGREGATIONS, PLACEMENTS, WEIGHTS, Aggregate, Placement, Weight
from approxkl.estimators import k3_of

# The order of k3's subtractions decides how it rounds.
FORMS: dict[str, Callable[[Array], Array]] = {
    "stable": k3_of,
    "(exp(d) - d) - 1": lambda d: (namespace(d).exp(d) - d) - 1,
    "(exp(d) - 1) - d": lambda d: (namespace(d).exp(d) - 1) - d,
    "expm1(d) - d": lambda d: namespace(d).expm1(d) - d,
}


@dataclass(frozen=True)
class Recipe:
    """A framework's KL term, callable like `k3`. `dataclasses.replace` makes a variant.

    The steps run in the order of the fields: cast, clip, estimator, weight, clamp.

    Parameters
    ----------
    name
        For tables and messages.
    float32
        Whether to cast to float32, instead of computing in the inputs' type.
    clip, clamp
        Symmetric bounds on the log-ratio and on the result.
    estimator, form
        The value, where "abs" is |k1|; and for k3 the order of its subtractions, such as "(exp(d) -
        d) - 1", which decides how it rounds.
    weight, clip_detaches_weight
        Whether to multiply by q/sampler, with a gradient ("ratio") or without ("detached"), or by
        1 with the gradient of log q ("unit"); and whether a clipped token's weight loses its
        gradient.
    k2_gradient, k2_weight_cap
        Whether to keep the value, but take the gradient of an unclipped k2. Given a cap, that
        gradient is times q/sampler, up to the cap.
    samples_by_engine
        Whether a file's sampler is its inference engine, and not the trainer's old policy.
    placement, aggregate
        Where the term goes ("monitor" if it is only logged), and how its log averages tokens.
    releases, removed_in
        Which releases of the framework it describes, and the first that lacks its trainer.
    commit, note
        Where it was read from, and anything else to know.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.Recipe("mine", estimator="k2", clip=1)([-1.0, -9.0], [-1.5, -1.0])
    array([0.125, 0.5  ])
    """

    name: str
    _: KW_ONLY
    float32: bool = False
    clip: float | None = None
    estimator: Literal["k1", "k2", "k3", "abs"] = "k3"
    form: str = "stable"
    weight: Weight | None = None
    clip_detaches_weight: bool = False
    clamp: float | None = None
    k2_gradient: bool = False
    k2_weight_cap: float | None = None
    samples_by_engine: bool = False
    placement: Placement = "loss"
    aggregate: Aggregate = "token-mean"
    releases: str = ""
    removed_in: str = ""
    commit: str = ""
    note: str = ""

    def __post_init__(self) -> None:
        options = {
            "estimator": ("k1", "k2", "k3", "abs"),
            "form": FORMS,
            "placement": PLACEMENTS,
            "aggregate": AGGREGATIONS,
            **({} if self.weight is None else {"weight": WEIGHTS}),
        }
        for field, allowed in options.items():
            object.__setattr__(self, field, checks.choice(field, getattr(self, field), allowed))
        for field in ("float32", "clip_detaches_weight", "k2_gradient", "samples_by_engine"):
            if not isinstance(getattr(self, field), bool):
                raise ValueError(f"{field} must be true or false, not {getattr(self, field)!r}")
        for field in ("clip", "clamp", "k2_weight_cap"):
            if getattr(self, field) is not None:
                object.__setattr__(self, field, checks.number(field, getattr(self, field), above=0))
        if self.k2_weight_cap and not self.k2_gradient:
            raise ValueError("k2_weight_cap weights k2's gradient, so it needs k2_gradient")

    def __call__(
        self,
        logprob: Array,
        ref_logprob: Array,
        *,
        mask: Array = None,
        clip: float | None = None,
        sampler_logprob: Array = None,
    ) -> Array:
        """Return each token's value. A weight of q/sampler needs `sampler_logprob`."""
        if clip is not None:
            return replace(self, clip=clip)(
                logprob, ref_logprob, mask=mask, sampler_logprob=sampler_logprob
            )
        log_ratio, weight, k2_weight = self._inputs(logprob, ref_logprob, mask, sampler_logprob)
        with quiet(namespace(log_ratio)):
            value = _bounded(self._unclamped(log_ratio, weight), self.clamp)
            if self.k2_gradient:
                k2 = k2_weight * (log_ratio * log_ratio / 2)
                value = k2 - detach(k2) + detach(value)
            return nan_if_stray(value, mask)

    def slope(
        self,
        logprob: Array,
        ref_logprob: Array,
        *,
        mask: Array = None,
        sampler_logprob: Array = None,
    ) -> Array:
        """Return the derivative of the value in `logprob`, as torch's autograd gives it."""
        log_ratio, weight, k2_weight = self._inputs(logprob, ref_logprob, mask, sampler_logprob)
        xp = namespace(log_ratio)
        with quiet(xp):
            d = _bounded(log_ratio, self.clip)
            unclipped = ~(xp.abs(log_ratio) > (self.clip or math.inf))
            slopes = {"k1": xp.ones_like(d), "k2": -d, "k3": -xp.expm1(d), "abs": -xp.sign(d)}
            value = self._unclamped(log_ratio, weight)
            # A product, not a choice: like autograd, it gives NaN where exp overflowed.
            is_free = cast(~(xp.abs(value) > (self.clamp or math.inf)), d.dtype)
            slope = xp.where(unclipped, slopes[self.estimator] * is_free, 0)
            if weight is not None:
                slope = weight * slope
                if self.weight != "detached":
                    slope = slope + xp.where(
                        unclipped | (not self.clip_detaches_weight), value * is_free, 0
                    )
            slope = -k2_weight * log_ratio if self.k2_gradient else slope
            slope = slope if mask is None else xp.where(as_mask(mask, like=slope), slope, 0)
            return nan_if_stray(slope + 0, mask)

    def clamped(self, logprob: Array, ref_logprob: Array, *, mask: Array = None) -> Array:
        """Tell for each token whether the clip or the clamp changes it, before any weight."""
        log_ratio, *_ = self._inputs(logprob, ref_logprob, mask, None)
        with quiet(namespace(log_ratio)):
            value = self._unclamped(log_ratio, None)
            return (abs(log_ratio) > (self.clip or math.inf)) | (
                abs(value) > (self.clamp or math.inf)
            )

    def _inputs(
        self, logprob: Array, ref_logprob: Array, mask: Array, sampler_logprob: Array
    ) -> tuple[Array, Array, Array]:
        """Return the log-ratio, the weight and k2's, in the type that the framework would use."""
        if self.weight == "unit":
            sampler_logprob = detach(logprob)
        is_weighted = bool(self.weight or self.k2_weight_cap) and sampler_logprob is not None
        given = (logprob, ref_logprob, *([sampler_logprob] if is_weighted else []))
        arrays = as_arrays(*given)
        check_broadcast(*(array.shape for array in arrays))
        xp, dtype = namespace(*arrays), working_type(given, arrays)
        types = [a.dtype for v, a in zip(given, arrays, strict=True) if type(v) not in (int, float)]
        if self.float32:
            dtype = xp.float32
        elif types and all(one == types[0] for one in types) and "float16" in str(types[0]):
            dtype = types[0]
        policy, *others = (cast(array, dtype) for array in arrays)
        with quiet(xp):
            gaps = [other - policy for other in others]
            if mask is not None:
                gaps = [xp.where(as_mask(mask, like=gap), gap, xp.zeros_like(gap)) for gap in gaps]
            ratio = xp.exp(-gaps[1]) if is_weighted else None
        is_capped = is_weighted and self.k2_weight_cap
        k2_weight = detach(_bounded(ratio, self.k2_weight_cap)) if is_capped else 1
        return gaps[0], ratio if self.weight else None, k2_weight

    def _unclamped(self, log_ratio: Array, weight: Array) -> Array:
        xp, d = namespace(log_ratio), _bounded(log_ratio, self.clip)
        if self.estimator == "k3":
            is_short = self.form == "stable" and "float16" in str(d.dtype)
            value = FORMS[self.form](cast(d, xp.float32) if is_short else d)
        else:
            value = (
                d * d / 2
                if self.estimator == "k2"
                else xp.abs(d)
                if self.estimator == "abs"
                else 0 - d
            )
        if weight is None:
            return value
        if self.weight == "detached":
            weight = detach(weight)
        elif self.clip_detaches_weight:
            weight = xp.where(d == log_ratio, weight, detach(weight))
        return weight * value


def _bounded(values: Array, bound: float | None) -> Array:
    # NumPy's clip widens bfloat16.
    return (
        values
        if bound is None
        else cast(namespace(values).clip(values, -bound, bound), values.dtype)
    )
