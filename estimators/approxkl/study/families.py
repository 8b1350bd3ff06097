"""The distributions that a config can name. Each is one class: its keys, and what they build."""

import difflib
import functools
import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl._core.text import listed
from approxkl.distributions.base import Distribution
from approxkl.distributions.categorical import MAX_VOCABULARY, Categorical, log_softmax
from approxkl.distributions.gaussian import MAX_DIMENSION, MultivariateNormal, Normal
from approxkl.distributions.markov import MAX_TOKENS, MarkovPolicy
from approxkl.distributions.mixture import Mixture
from approxkl.distributions.pairing import DistributionLike
from approxkl.io.reading import EXAMPLE
from approxkl.study.family import Context, Family, KeyPath
from approxkl.study.schema import Count, Seed, under, whole
from approxkl.study.wording import object_name

Positive = Annotated[float, Field(gt=0)]
Size = Annotated[int, whole(most=MAX_VOCABULARY)]
WHOLE_KEYS = ("dimension", "size", "top_k", "max_length", "index", "seed")


def _numbers(given: Any) -> Any:
    """JSON, and so a manifest, can spell −inf only as text."""
    if not isinstance(given, list):
        return given
    return [v if type(v) is float else -math.inf if v == "-inf" else _numbers(v) for v in given]


# Each may instead be the name of a .npy file.
Logit = Annotated[float, Field(allow_inf_nan=True)]
Logits = Annotated[list[Logit] | str, BeforeValidator(_numbers)]
LogitRows = Annotated[list[list[Logit]] | str, BeforeValidator(_numbers)]


class NormalKeys(Family, name="normal"):
    mean: float = 0.0
    std: float = 1.0

    def build(self, context: Context) -> Distribution:
        return Normal(self.mean, self.std)


class MultivariateNormalKeys(Family, name="multivariate-normal"):
    mean: list[float] | float = 0.0
    cov: list[list[float]] | None = None
    dimension: Annotated[int, whole(most=MAX_DIMENSION)] | None = None
    std: Positive | list[Positive] = 1.0
    correlation: Annotated[float, Field(gt=-1, lt=1)] = 0.0  # of neighbouring coordinates

    def build(self, context: Context) -> Distribution:
        sizes = {len(given) for given in (self.mean, self.cov, self.std) if isinstance(given, list)}
        size = self.dimension or max(sizes, default=0)
        if not size or (self.dimension and sizes - {size}) or np.size(self.std) not in (1, size):
            raise ValueError(
                "give dimension, or else a list for mean, std or cov, and only one size"
            )
        if self.cov is not None and (self.std, self.correlation) != (1, 0):
            raise ValueError("give either cov, or std and correlation")
        index = np.arange(checks.count("the dimension", size, most=MAX_DIMENSION))
        cov = np.outer(self.std, self.std) * self.correlation ** np.abs(index[:, None] - index)
        mean = self.mean if isinstance(self.mean, list) else np.full(size, self.mean)
        return MultivariateNormal(mean, cov if self.cov is None else self.cov)


class CategoricalKeys(Family, name="categorical"):
    probs: list[float] | str | None = None
    logits: Logits | None = None

    def build(self, context: Context) -> Distribution:
        return Categorical(context.numbers(self.probs, 1), logits=context.numbers(self.logits, 1))


class Bernoulli(Family, name="bernoulli"):
    prob: Annotated[float, Field(ge=0, le=1)]  # of outcome 0

    def build(self, context: Context) -> Distribution:
        return Categorical([self.prob, 1 - self.prob])


class Dirichlet(Family, name="dirichlet"):
    size: Size
    concentration: Positive = 1.0
    seed: Seed = 0

    def build(self, context: Context) -> Distribution:
        return Categorical(logits=_log_gammas(self.concentration, (self.size,), self.seed))


class Zipf(Family, name="zipf"):
    size: Size
    exponent: Annotated[float, Field(ge=0, le=1000)] = 1.0

    def build(self, context: Context) -> Distribution:
        return Categorical(logits=-self.exponent * np.log(np.arange(1, self.size + 1)))


class NextToken(Family, name="next-token"):
    model: Literal["policy", "reference"]
    index: Annotated[int, whole(0)] = 0

    def build(self, context: Context) -> Distribution:
        recorded = _recorded_distributions()
        index = checks.count("index", self.index, least=0, most=len(recorded) - 1)
        return Categorical(logits=recorded[index, int(self.model == "reference")])


class Markov(Family, name="markov"):
    max_length: Count
    probs: list[list[float]] | str | None = None
    logits: LogitRows | None = None
    size: Annotated[int, whole(2, MAX_TOKENS)] | None = None  # for a random table
    stop: Annotated[float, Field(gt=0, lt=1)] = 0.05  # its chance of the end token
    seed: Seed = 0

    def build(self, context: Context) -> Distribution:
        if [self.probs, self.logits, self.size].count(None) != 2:
            raise ValueError("give one of probs, logits and size")
        if self.size is None:
            probs, logits = (context.numbers(given, 2) for given in (self.probs, self.logits))
            return MarkovPolicy(probs, logits=logits, max_length=self.max_length)
        going_on = np.exp(log_softmax(_log_gammas(1.0, (self.size, self.size - 1), self.seed)))
        probs = np.insert((1 - self.stop) * going_on, 0, self.stop, axis=1)
        return MarkovPolicy(probs, max_length=self.max_length)


class Perturbed(Family, name="perturbed"):
    scale: Annotated[float, Field(ge=0, le=1000)]  # of normal noise on the logits
    seed: Seed = 0
    of: Any = None  # "q", "p", a table, or from Python a distribution

    def build(self, context: Context) -> Distribution:
        base = context.find(self.of)
        if not isinstance(base, Categorical | MarkovPolicy):
            raise ValueError("only a categorical or Markov distribution can be perturbed")
        noise = np.random.default_rng([self.seed, 1]).standard_normal(base.logprobs.shape)
        logits = base.logprobs + self.scale * noise
        if isinstance(base, MarkovPolicy):
            return MarkovPolicy(logits=logits, max_length=base.max_length)
        return Categorical(logits=logits) if self.scale else base


_IN_PLACE_OF_TEMPERING: dict[type, str] = {
    Normal: ": change its std instead",
    MarkovPolicy: ": divide its logits by the temperature instead",
}


class Tempered(Family, name="tempered"):
    temperature: float = 1.0
    top_k: Count | None = None
    top_p: float | None = None
    of: Any = None  # "q", "p", a table, or from Python a distribution

    def build(self, context: Context) -> Distribution:
        if not isinstance(base := context.find(self.of), Categorical):
            raise ValueError(
                f"only a categorical distribution can be tempered, not a {object_name(base)}"
                + _IN_PLACE_OF_TEMPERING.get(type(base), "")
            )
        tempered = base.tempered(self.temperature)
        if self.top_k is None and self.top_p is None:
            return tempered
        return tempered.truncated(top_k=self.top_k, top_p=self.top_p)


class Scipy(Family, name="scipy"):
    name: str  # of a distribution in scipy.stats
    parameters: dict[str, float] = Field(default_factory=dict)

    def build(self, context: Context) -> DistributionLike:
        known = _scipy_parameters(self.name)
        for key in self.parameters.keys() - known:
            raise ValueError(
                f"unknown parameter {key!r} of {self.name}: {checks.suggestion(key, known)}"
            )
        if missing := [key for key in known if key not in (*self.parameters, "loc", "scale")]:
            raise ValueError(f"parameters: {self.name} needs {listed(missing)}")
        # Counts such as a binomial's n must be integers.
        given = {
            key: int(v) if v == round(v) and abs(v) < 1e15 else v
            for key, v in self.parameters.items()
        }
        frozen = _scipy_families()[self.name](**given)
        if np.isnan(frozen.support()).any():
            raise ValueError(
                f"parameters: scipy.stats.{self.name} does not take {given}: check their ranges"
            )
        return frozen

    @classmethod
    def sweepable(cls, table: dict[str, Any]) -> list[KeyPath]:
        return [("parameters", key) for key in _scipy_parameters(table.get("name"))]


class MixtureKeys(Family, name="mixture"):
    components: Annotated[list[Any], Field(max_length=100)]
    weights: list[float] | None = None  # equal by default; they need not sum to 1

    def build(self, context: Context) -> Distribution:
        if not self.components:
            raise ValueError("components is empty: give at least one")
        components = []
        for index, one in enumerate(self.components):
            with under(f"components.{index}"):
                components.append(context.find(one))
        return Mixture(components, [1] * len(components) if self.weights is None else self.weights)

    @classmethod
    def sweepable(cls, table: dict[str, Any]) -> list[KeyPath]:
        return [("weights", index) for index, _ in _entries(table, "weights")]

    @classmethod
    def parts(cls, table: dict[str, Any]) -> dict[KeyPath, Any]:
        return {("components", index): one for index, one in _entries(table, "components")}


def _entries(table: dict[str, Any], key: str) -> list[tuple[int, Any]]:
    return list(enumerate(table[key])) if isinstance(table.get(key), list) else []


@functools.cache
def _scipy_families() -> dict[str, Any]:
    """Return only distributions, so that a config can call nothing else."""
    from scipy import stats

    kinds = stats.rv_continuous, stats.rv_discrete
    return {name: one for name, one in vars(stats).items() if isinstance(one, kinds)}


def _scipy_parameters(name: Any) -> list[str]:
    if not isinstance(name, str) or name not in _scipy_families():
        close = difflib.get_close_matches(str(name).lower(), _scipy_families())
        raise ValueError(
            f"name: {name!r} is not a distribution of one variable in scipy.stats: "
            + (f"did you mean {' or '.join(map(repr, close))}?" if close else "try 't' or 'beta'")
        )
    family = _scipy_families()[name]
    shapes = (family.shapes or "").replace(",", " ").split()
    return [*shapes, "loc", *(["scale"] if hasattr(family, "pdf") else [])]


def _log_gammas(concentration: float, shape: tuple[int, ...], seed: int) -> Floats:
    """Draw in log space, by G(a) = G(a + 1) × U^(1/a): for a small a, G itself underflows."""
    rng = np.random.default_rng(seed)
    boosted = np.log(rng.gamma(concentration + 1, size=shape))
    return np.asarray(boosted - rng.exponential(size=shape) / concentration)


@functools.cache
def _recorded_distributions() -> Floats:
    with np.load(EXAMPLE) as file:
        return np.asarray(file["next_token_logprobs"])
