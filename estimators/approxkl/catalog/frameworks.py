"""The recipes of training frameworks, as read from their source.

A full name keeps its per-token values and slopes for good. When a framework changes them, the new
term gets a new name, and the framework's bare name moves to it.
"""

from dataclasses import replace
from typing import Any

from approxkl._core import checks
from approxkl._core.options import Aggregate, Placement
from approxkl.catalog.recipes import Recipe

# How the frameworks that offer both placements average what they log.
_AGGREGATES: dict[tuple[str, Placement], Aggregate] = {
    ("verl", "loss"): "token-mean",
    ("verl", "reward"): "seq-mean-token-mean",
    ("openrlhf", "loss"): "token-mean",
    ("openrlhf", "reward"): "seq-mean-token-mean",
    ("slime", "loss"): "seq-mean-token-mean",
    ("slime", "reward"): "token-mean",
}


def placed(one: Recipe, placement: Placement) -> Recipe:
    """Move a recipe, with the aggregation that its framework uses there."""
    moved = replace(one, placement=placement)
    return one if moved == one else _aggregated(moved)


def _aggregated(one: Recipe) -> Recipe:
    key = one.name.partition("/")[0], one.placement
    return replace(one, aggregate=_AGGREGATES.get(key, one.aggregate))


def _variants(base: Recipe, variants: dict[str, dict[str, Any]]) -> dict[str, Recipe]:
    made = [replace(base, name=f"{base.name}/{name}", **keys) for name, keys in variants.items()]
    return {one.name: _aggregated(one) for one in made}


_EXP_D_1, _EXP_1_D = "(exp(d) - d) - 1", "(exp(d) - 1) - d"
_K1: dict[str, Any] = {"estimator": "k1"}
_K1_REWARD = _K1 | {"placement": "reward"}
_K2: dict[str, Any] = {"estimator": "k2"}

_ACCUMULATED = "With accumulation, TRL logs the mean of the micro-batches' values."
_TRL_GRPO = _variants(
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
_TRL_PPO = _variants(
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
_TRL_RLOO = _variants(
    Recipe(
        "trl-rloo",
        releases="0.22.0 to 1.20.0",
        note="The reward is charged each sequence's sum, although the log is a token mean.",
    ),
    {"k1": _K1_REWARD},
)
_VERL = _variants(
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
_OPENRLHF = _variants(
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
_OPEN_INSTRUCT = _variants(
    Recipe(
        "open-instruct", clip=40, form="expm1(d) - d", releases="0.1.0 to 0.3.0", commit="e6c3044a"
    ),
    {"2": {}, "0": _K1, "1": _K2, "3": _K1 | {"weight": "ratio"}},
)
_UNIT: dict[str, Any] = {"weight": "unit", "note": "This weight is NeMo RL's default."}
_NEMO_RL = _variants(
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
_SLIME = _variants(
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
_SB3 = _variants(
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
_TUTORIALS = _variants(
    Recipe("grpo", form=_EXP_D_1, aggregate="seq-mean-token-mean"),
    {"clip50": {"clip": 50, "note": "The form in tutorials, not that of any release."}},
)

# Each framework's default comes first.
RECIPES = (_TRL_GRPO | _TRL_PPO | _TRL_RLOO | _VERL | _OPENRLHF) | (
    _OPEN_INSTRUCT | _NEMO_RL | _SLIME | _SB3 | _TUTORIALS
)
DEFAULTS = {name.split("/")[0]: one for name, one in reversed(RECIPES.items())}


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

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.recipe("verl/low_var_kl")([-9.0], [-1.0])  # its result is clamped
    array([10.])
    """
    return DEFAULTS.get(name) or RECIPES[checks.choice("recipe", name, RECIPES)]
