"""The KL terms of training frameworks, as data that was read from their source.

A recipe keeps its framework's flaws: it casts, clips and rounds as the framework does. A full name
keeps its per-token values and slopes for good. When a framework changes them, the new term gets a
new name, and the framework's bare name moves to it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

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
from approxkl._core.checks import AGGREGATIONS, PLACEMENTS, WEIGHTS, Aggregate, Placement, Weight
from approxkl.estimators import k3_of

# Throughout, d is log r. The order of k3's subtractions decides how it rounds.
FORMS: dict[str, Callable[[Array], Array]] = {
    "stable": k3_of,
    "(exp(d) - d) - 1": lambda d: (namespace(d).exp(d) - d) - 1,
    "(exp(d) - 1) - d": lambda d: (namespace(d).exp(d) - 1) - d,
    "expm1(d) - d": lambda d: namespace(d).expm1(d) - d,
}
# Each estimator's derivative in log q.
_SLOPES: dict[str, Callable[[Array], Array]] = {
    "k1": lambda d: namespace(d).ones_like(d),
    "k2": lambda d: -d,
    "k3": lambda d: -namespace(d).expm1(d),
    "abs": lambda d: -namespace(d).sign(d),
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

    Notes
    -----
    `form` is "stable", "(exp(d) - d) - 1", "(exp(d) - 1) - d" or "expm1(d) - d". A recipe's `slope`
    gives its gradient for each token, and `clamped` says where a bound acts. The "unit" weight,
    which NeMo RL uses, is always 1, and so does not correct for stale draws.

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
        options: dict[str, Iterable[str]] = {
            "estimator": _SLOPES,
            "form": FORMS,
            "placement": PLACEMENTS,
            "aggregate": AGGREGATIONS,
        }
        if self.weight is not None:
            options["weight"] = WEIGHTS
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
            clipped = replace(self, clip=clip)
            return clipped(logprob, ref_logprob, mask=mask, sampler_logprob=sampler_logprob)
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
            if self.k2_gradient:
                slope = -k2_weight * log_ratio
            else:
                slope = self._own_slope(log_ratio, weight)
            if mask is not None:
                slope = xp.where(as_mask(mask, like=slope), slope, 0)
            return nan_if_stray(slope + 0, mask)

    def clamped(self, logprob: Array, ref_logprob: Array, *, mask: Array = None) -> Array:
        """Tell for each token whether the clip or the clamp changes it, before any weight."""
        log_ratio, *_ = self._inputs(logprob, ref_logprob, mask, None)
        with quiet(namespace(log_ratio)):
            value = self._unclamped(log_ratio, None)
            return _exceeds(log_ratio, self.clip) | _exceeds(value, self.clamp)

    def _inputs(
        self, logprob: Array, ref_logprob: Array, mask: Array, sampler_logprob: Array
    ) -> tuple[Array, Array, Array]:
        """Return the log-ratio, the weight and k2's, in the type that the framework would use."""
        if self.weight == "unit":
            sampler_logprob = detach(logprob)
        is_weighted = bool(self.weight or self.k2_weight_cap) and sampler_logprob is not None
        given = (logprob, ref_logprob, sampler_logprob) if is_weighted else (logprob, ref_logprob)
        policy, *others = self._cast(given)
        xp = namespace(policy)
        with quiet(xp):
            gaps = [other - policy for other in others]
            if mask is not None:
                gaps = [xp.where(as_mask(mask, like=gap), gap, xp.zeros_like(gap)) for gap in gaps]
            if not is_weighted:
                return gaps[0], None, 1
            ratio = xp.exp(-gaps[1])
        k2_weight = detach(_bounded(ratio, self.k2_weight_cap)) if self.k2_weight_cap else 1
        return gaps[0], ratio if self.weight else None, k2_weight

    def _cast(self, given: tuple[Array, ...]) -> list[Array]:
        """Unlike our own estimators, a framework leaves 16-bit inputs in 16 bits."""
        arrays = as_arrays(*given)
        check_broadcast(*(array.shape for array in arrays))
        types = [a.dtype for v, a in zip(given, arrays, strict=True) if type(v) not in (int, float)]
        if self.float32:
            dtype = namespace(*arrays).float32
        elif types and all(one == types[0] for one in types) and "float16" in str(types[0]):
            dtype = types[0]
        else:
            dtype = working_type(given, arrays)
        return [cast(array, dtype) for array in arrays]

    def _unclamped(self, log_ratio: Array, weight: Array) -> Array:
        xp, d = namespace(log_ratio), _bounded(log_ratio, self.clip)
        if self.estimator == "k1":
            value = 0 - d
        elif self.estimator == "k2":
            value = d * d / 2
        elif self.estimator == "abs":
            value = xp.abs(d)
        elif self.form == "stable" and "float16" in str(d.dtype):
            value = k3_of(cast(d, xp.float32))
        else:
            value = FORMS[self.form](d)
        if weight is None:
            return value
        if self.weight == "detached":
            weight = detach(weight)
        elif self.clip_detaches_weight:
            weight = xp.where(d == log_ratio, weight, detach(weight))
        return weight * value

    def _own_slope(self, log_ratio: Array, weight: Array) -> Array:
        """Differentiate weight × estimator by the product rule, with 0 wherever a bound acts."""
        xp, d = namespace(log_ratio), _bounded(log_ratio, self.clip)
        value, is_unclipped = self._unclamped(log_ratio, weight), ~_exceeds(log_ratio, self.clip)
        # A product, not a choice: like autograd, it gives NaN where exp overflowed.
        is_unclamped = cast(~_exceeds(value, self.clamp), d.dtype)
        slope = xp.where(is_unclipped, _SLOPES[self.estimator](d) * is_unclamped, 0)
        if weight is None:
            return slope
        if self.weight == "detached":
            return weight * slope
        has_gradient = is_unclipped | (not self.clip_detaches_weight)
        return weight * slope + xp.where(has_gradient, value * is_unclamped, 0)


def _bounded(values: Array, bound: float | None) -> Array:
    if bound is None:
        return values
    clipped = namespace(values).clip(values, -bound, bound)
    return cast(clipped, values.dtype)  # NumPy widens bfloat16


def _exceeds(values: Array, bound: float | None) -> Array:
    return abs(values) > (bound or math.inf)


RECIPES: dict[str, Recipe] = {}  # by full name, as in "verl/low_var_kl"
DEFAULTS: dict[str, Recipe] = {}  # by the framework's name
# How the frameworks that offer both placements average what they log.
_AGGREGATES: dict[tuple[str, Placement], Aggregate] = {
    ("verl", "loss"): "token-mean",
    ("verl", "reward"): "seq-mean-token-mean",
    ("openrlhf", "loss"): "token-mean",
    ("openrlhf", "reward"): "seq-mean-token-mean",
    ("slime", "loss"): "seq-mean-token-mean",
    ("slime", "reward"): "token-mean",
}


def recipe(name: str) -> Recipe:
    """Return a training framework's KL term.

    Parameters
    ----------
    name
        Such as "verl/low_var_kl". A framework's name alone gives its present default, and so may
        change with it. `approxkl recipes` lists them.

    Returns
    -------
    A `Recipe`, which is callable like `k3`.

    Notes
    -----
    Each was read from the source, at both ends of its range of releases and at some between. Where
    a framework's KL is off by default, its bare name is the term that its switch turns on: for verl
    the one in the reward, and for slime the loss.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.recipe("verl/low_var_kl")([-9.0], [-1.0])  # its result is clamped
    array([10.])
    """
    return DEFAULTS.get(name) or RECIPES[checks.choice("recipe", name, RECIPES)]


def placed(one: Recipe, placement: Placement) -> Recipe:
    """Move a recipe, with the aggregation that its framework uses there."""
    moved = replace(one, placement=placement)
    return one if moved == one else _aggregated(moved)


def _aggregated(one: Recipe) -> Recipe:
    key = one.name.partition("/")[0], one.placement
    return replace(one, aggregate=_AGGREGATES.get(key, one.aggregate))


def _framework(base: Recipe, variants: dict[str, dict[str, Any]]) -> None:
    """Add a framework's recipes, each given by how it differs from `base`. Its default is first."""
    for name, changes in variants.items():
        one = _aggregated(replace(base, name=f"{base.name}/{name}", **changes))
        RECIPES[one.name] = one
        DEFAULTS.setdefault(base.name, one)


_EXP_D_1, _EXP_1_D = "(exp(d) - d) - 1", "(exp(d) - 1) - d"
_K1: dict[str, Any] = {"estimator": "k1"}
_K1_REWARD = _K1 | {"placement": "reward"}
_K2: dict[str, Any] = {"estimator": "k2"}

_ACCUMULATED = "With accumulation, TRL logs the mean of the micro-batches' values."
_framework(
    Recipe("trl-grpo", form=_EXP_D_1, commit="f2cd5771"),
    {
        "k3-ratio": {
            "weight": "ratio",
            "releases": "0.26.0 to 1.20.0",
            "note": (
                "This is use_bias_correction_kl=True, the default from 1.10.0. Up to 1.17.1 it "
                'also needs importance_sampling_level="token", the default: with "sequence", the '
                f"weight there is the geometric mean of the sequence's ratios. {_ACCUMULATED}"
            ),
        },
        "k3": {
            "releases": "0.16.0 to 1.20.0",
            "note": f"From 1.10.0 it needs use_bias_correction_kl=False. {_ACCUMULATED}",
        },
    },
)
_framework(
    Recipe(
        "trl-ppo",
        form=_EXP_1_D,
        placement="reward",
        aggregate="seq-mean-token-sum",
        releases="0.17.0 to 1.12.0",
        removed_in="1.13.0",
        commit="f2cd5771",
    ),
    {"k1": _K1, "k3": {}},
)
_framework(
    Recipe(
        "trl-rloo",
        releases="0.22.0 to 1.20.0",
        note="The reward is charged each sequence's sum, although the log is a token mean.",
    ),
    {"k1": _K1_REWARD},
)
_framework(
    Recipe(
        "verl",
        form=_EXP_D_1,
        releases="0.4.1 to 0.9.1",
        commit="1dda039b",
        note=(
            "Both of verl's switches are off by default. use_kl_in_reward then takes kl, and "
            "use_kl_loss takes low_var_kl, as every example with a loss does."
        ),
    ),
    {
        "kl": _K1_REWARD,
        "abs": {"estimator": "abs"},
        "mse": _K2,
        "low_var_kl": {"clip": 20, "clamp": 10},
        "k3+": {"clip": 20, "clamp": 10, "k2_gradient": True, "releases": "0.8.0 to 0.9.1"},
    },
)
# OpenRLHF clips d at +10, and not below. Under its clamp, that gives what ±20 gives.
_MENDED: dict[str, Any] = {"clip": 20, "releases": "0.11.2", "commit": ""}
_UNBIASED: dict[str, Any] = {
    "k2_gradient": True,
    "k2_weight_cap": 10,
    "releases": "0.11.1 to 0.11.2",
    "commit": "",
    "note": "This is unbiased_gradient, which acts only on a loss.",
}
_framework(
    Recipe(
        "openrlhf",
        float32=True,
        form=_EXP_1_D,
        clamp=10,
        releases="0.8.6 to 0.11.2",
        commit="3c3be623",
        note="The framework offers it in the reward or as a loss.",
    ),
    {
        "k1": _K1_REWARD,
        "k2": _K2,
        "k3": {
            "releases": "0.8.6 to 0.11.1",
            "note": "Its gradient is NaN above d = 88.7. openrlhf/k3-clipped is the mended one.",
        },
        "k3-clipped": _MENDED,
        "k1-unbiased": _K1 | _UNBIASED,
        "k2-unbiased": _K2 | _UNBIASED,
        "k3-unbiased": _MENDED | _UNBIASED,
    },
)
_framework(
    Recipe(
        "open-instruct", clip=40, form="expm1(d) - d", releases="0.1.0 to 0.3.0", commit="e6c3044a"
    ),
    {"2": {}, "0": _K1, "1": _K2, "3": _K1 | {"weight": "ratio"}},
)
_UNIT: dict[str, Any] = {"weight": "unit", "note": "This weight is NeMo RL's default."}
_framework(
    Recipe(
        "nemo-rl",
        clip=20,
        form=_EXP_1_D,
        weight="ratio",
        clip_detaches_weight=True,
        clamp=10,
        samples_by_engine=True,
        releases="0.7.0",
        commit="7ea279ab",
        note="This needs use_on_policy_kl_approximation, which is off by default.",
    ),
    {"k3-unit": _UNIT, "k1-unit": _K1 | _UNIT, "k2-unit": _K2 | _UNIT}
    | {"k3": {}, "k1": _K1, "k2": _K2},
)
_framework(
    Recipe(
        "slime",
        float32=True,
        form=_EXP_1_D,
        releases="0.2.1 to 0.3.1",
        commit="624b824a",
        note=(
            "slime has no KL by default, and under GRPO, its default, one in the reward has no "
            "effect. --use-kl-loss takes k1, although the examples choose low_var_kl. A "
            "differentiable ratio is optional."
        ),
    ),
    {"k1-loss": _K1, "k1": _K1_REWARD, "k2": _K2, "k3": {}, "low_var_kl": {"clamp": 10}},
)
_framework(
    Recipe(
        "sb3",
        form=_EXP_1_D,
        placement="monitor",
        releases="1.1.0 to 2.9.2",
        commit="e05d2dbe",
        note=(
            "Here q is the old policy and p the new one. approx_kl is a mean over the last epoch's "
            "minibatches, while the policy still moves. A minibatch above 1.5 × target_kl stops "
            "the update."
        ),
    ),
    {"k3": {}},
)
_framework(
    Recipe("grpo", form=_EXP_D_1, aggregate="seq-mean-token-mean"),
    {"clip50": {"clip": 50, "note": "The form in tutorials, not that of any release."}},
)
