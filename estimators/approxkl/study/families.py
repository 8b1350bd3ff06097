"""The distributions that a config can name.

Each is one `Family`: its fields are its config keys, `build` makes the distribution, and `words`
describes it in a caption. A side of a pair is a table such as `{ family = "zipf", size = 100 }`,
which may be made from other tables, or from the other side.
"""

import difflib
import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl._core.text import listed
from approxkl.distributions.adapters import Mixture
from approxkl.distributions.base import Distribution
from approxkl.distributions.categorical import MAX_VOCABULARY, Categorical, log_softmax
from approxkl.distributions.gaussian import MAX_DIMENSION, MultivariateNormal, Normal
from approxkl.distributions.markov import MAX_TOKENS, MarkovPolicy
from approxkl.distributions.pairing import DistributionLike, as_distribution
from approxkl.io.reading import EXAMPLE
from approxkl.study.grids import plain
from approxkl.study.schema import Count, Keys, Seed, under, whole

KeyPath: TypeAlias = tuple[str | int, ...]
Positive = Annotated[float, Field(gt=0)]
Size = Annotated[int, whole(most=MAX_VOCABULARY)]
_MOST_LISTED = 5  # numbers of a list that a caption spells out


@dataclass(frozen=True)
class Context:
    """Where a family finds the other distributions and the files that its keys name."""

    sides: dict[str, Any]
    folder: Path
    within: tuple[str, ...] = ()  # the sides that are being built
    built: dict[str, Distribution] = field(default_factory=dict)

    def side(self, name: str) -> Distribution:
        if name not in self.built:
            if name in self.within:
                raise ValueError("q and p are made from each other: give one a family of its own")
            with under(name):
                self.built[name] = replace(self, within=(*self.within, name)).find(self.sides[name])
        return self.built[name]

    def find(self, given: Any) -> Distribution:
        """Build a table, or return the side that is named. None is the other side."""
        if isinstance(given, dict):
            return as_distribution(family_of(given).read(given).build(self), "it")
        if given is None:
            return self.side("p" if self.within[-1] == "q" else "q")
        if isinstance(given, str):
            return self.side(checks.choice("side", given, ("q", "p")))
        return as_distribution(given, "it")

    def numbers(self, given: Any, axes: int) -> Any:
        """Return a list as it is, or the contents of the .npy file that is named."""
        if not isinstance(given, str):
            return given
        try:  # mapping reads only the header, so that a huge file is refused at once
            array = np.lib.format.open_memmap(self.folder / given, mode="r")
        except OSError as error:
            raise ValueError(f"{self.folder / given} cannot be read: {error.strerror}") from None
        except (ValueError, EOFError, SyntaxError, TokenError) as error:
            raise ValueError(
                f"{given} is not a whole .npy file of numbers ({error}): save it with numpy.save"
            ) from None
        checks.count(f"the size of {given}", array.size, least=0, most=MAX_VOCABULARY)
        # A model's logits often keep a batch axis of length 1.
        return np.array(array.squeeze() if array.ndim > axes else array)


class Family(Keys):
    """A subclass needs only its fields and `build`. Its `name` is what a config calls it."""

    family: str

    def __init_subclass__(cls, name: str, **options: Any) -> None:
        super().__init_subclass__(**options)
        FAMILIES[name] = cls

    def build(self, context: Context) -> DistributionLike:
        raise NotImplementedError

    def words(self, other: str) -> str:
        """Describe it for a caption, or return "" to have its keys listed.

        A swept key holds its symbol here, in place of a number. `other` is for `described`.
        """
        return ""

    # These two look at a table before it is checked, since a sweep may yet fill it in.

    @classmethod
    def sweepable(cls, table: dict[str, Any]) -> list[KeyPath]:
        """Return the keys that a sweep may set."""
        return [(key,) for key in sorted(cls.model_fields.keys() - {"family", "of"})]

    @classmethod
    def parts(cls, table: dict[str, Any]) -> dict[KeyPath, Any]:
        """Return the distributions that it is made from."""
        return {("of",): table["of"]} if table.get("of") is not None else {}


FAMILIES: dict[str, type[Family]] = {}


def family_of(table: dict[str, Any]) -> type[Family]:
    if "family" not in table:
        raise ValueError(f"family is missing: choose from {', '.join(FAMILIES)}")
    with under("family"):
        return FAMILIES[checks.choice("family", table["family"], FAMILIES)]


def described(side: Any, other: str) -> str:
    """Put a side in words. `other` is the side that it is made from, unless it says."""
    if side is None or isinstance(side, str):
        return side or other
    if not isinstance(side, dict):
        return f"a {object_name(side)} given from Python"
    if "family" not in side:  # as a manifest stores such an object
        return f"a {side.get('object')} given from Python"
    family = FAMILIES.get(side["family"], Family)  # stored results open without a user's family
    missing = {key: None for key, one in family.model_fields.items() if one.is_required()}
    settings = (f"{key} = {_shown(value)}" for key, value in side.items() if key != "family")
    unchecked = family.model_construct(**(missing | side))
    return unchecked.words(other) or f"{side['family']}({', '.join(settings)})"


def object_name(distribution: Any) -> str:
    return type(getattr(distribution, "_given", distribution)).__name__


def _shown(value: Any) -> str:
    """Write a key's value, which is a symbol if the key is swept."""
    if isinstance(value, list):
        is_short = len(value) <= _MOST_LISTED and not any(isinstance(one, list) for one in value)
        return f"({', '.join(map(_shown, value))})" if is_short else "as in the config"
    return plain(value) if isinstance(value, int | float) and abs(value) < 1e300 else str(value)


def _squared(std: Any) -> str:
    return "1" if std == 1 else f"{_shown(std)}²"


def _with_infinities(given: Any) -> Any:
    """JSON, and so a manifest, can spell −inf only as text."""
    if not isinstance(given, list):
        return -math.inf if given == "-inf" else given
    return [one if type(one) is float else _with_infinities(one) for one in given]


# Each may instead be the name of a .npy file.
Logit = Annotated[float, Field(allow_inf_nan=True)]
Logits = Annotated[list[Logit] | str, BeforeValidator(_with_infinities)]
LogitRows = Annotated[list[list[Logit]] | str, BeforeValidator(_with_infinities)]


class NormalFamily(Family, name="normal"):
    mean: float = 0.0
    std: float = 1.0

    def build(self, context: Context) -> Distribution:
        return Normal(self.mean, self.std)

    def words(self, other: str) -> str:
        return f"N({_shown(self.mean)}, {_squared(self.std)})"


class MultivariateNormalFamily(Family, name="multivariate-normal"):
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

    def words(self, other: str) -> str:
        size = "" if self.dimension is None else f" in {_shown(self.dimension)} dimensions"
        spread = "the config's covariance" if self.cov else f"standard deviation {_shown(self.std)}"
        parts = [f"mean {_shown(self.mean)}", spread]
        if self.correlation:
            parts.append(f"correlation {_shown(self.correlation)}")
        return f"a Gaussian{size} with {listed(parts)}"


class CategoricalFamily(Family, name="categorical"):
    probs: list[float] | str | None = None
    logits: Logits | None = None

    def build(self, context: Context) -> Distribution:
        return Categorical(context.numbers(self.probs, 1), logits=context.numbers(self.logits, 1))

    def words(self, other: str) -> str:
        what, given = ("logits", self.logits) if self.logits else ("probabilities", self.probs)
        values = f"from {given}" if isinstance(given, str) else _shown(given)
        return f"categorical with {what} {values}"


class BernoulliFamily(Family, name="bernoulli"):
    prob: Annotated[float, Field(ge=0, le=1)]  # of outcome 0

    def build(self, context: Context) -> Distribution:
        return Categorical([self.prob, 1 - self.prob])

    def words(self, other: str) -> str:
        return f"Bernoulli({_shown(self.prob)})"


class DirichletFamily(Family, name="dirichlet"):
    size: Size
    concentration: Positive = 1.0
    seed: Seed = 0

    def build(self, context: Context) -> Distribution:
        return Categorical(logits=_log_gammas(self.concentration, (self.size,), self.seed))

    def words(self, other: str) -> str:
        return f"one Dirichlet({_shown(self.concentration)}) draw on {_shown(self.size)} tokens"


class ZipfFamily(Family, name="zipf"):
    size: Size
    exponent: Annotated[float, Field(ge=0, le=1000)] = 1.0

    def build(self, context: Context) -> Distribution:
        return Categorical(logits=-self.exponent * np.log(np.arange(1, self.size + 1)))

    def words(self, other: str) -> str:
        return f"Zipf({_shown(self.exponent)}) on {_shown(self.size)} tokens"


class NextTokenFamily(Family, name="next-token"):
    model: Literal["policy", "reference"]
    index: Annotated[int, whole(0)] = 0

    def build(self, context: Context) -> Distribution:
        recorded = _recorded_distributions()
        index = checks.count("index", self.index, least=0, most=len(recorded) - 1)
        return Categorical(logits=recorded[index, int(self.model == "reference")])

    def words(self, other: str) -> str:
        model = "SmolLM2-135M-Instruct" if self.model == "policy" else "SmolLM2-135M"
        return f"{model} at recorded position {_shown(self.index)}"


class MarkovFamily(Family, name="markov"):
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

    def words(self, other: str) -> str:
        chain = "the config's Markov chain"
        if self.size is not None:
            size, stop = _shown(self.size), _shown(self.stop)
            chain = f"a random Markov chain on {size} tokens that stops with chance {stop}"
        return f"{chain}, cut at {_shown(self.max_length)} tokens"


class PerturbedFamily(Family, name="perturbed"):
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

    def words(self, other: str) -> str:
        return f"{described(self.of, other)} with N(0, {_squared(self.scale)}) noise on its logits"


_IN_PLACE_OF_TEMPERING: dict[type, str] = {
    Normal: ": change its std instead",
    MarkovPolicy: ": divide its logits by the temperature instead",
}


class TemperedFamily(Family, name="tempered"):
    temperature: float = 1.0
    top_k: Count | None = None
    top_p: float | None = None
    of: Any = None  # "q", "p", a table, or from Python a distribution

    def build(self, context: Context) -> Distribution:
        base = context.find(self.of)
        if not isinstance(base, Categorical):
            raise ValueError(
                f"only a categorical distribution can be tempered, not a {object_name(base)}"
                + _IN_PLACE_OF_TEMPERING.get(type(base), "")
            )
        tempered = base.tempered(self.temperature)
        if self.top_k is None and self.top_p is None:
            return tempered
        return tempered.truncated(top_k=self.top_k, top_p=self.top_p)

    def words(self, other: str) -> str:
        base, steps = described(self.of, other), []
        if self.temperature != 1:
            steps.append(f"at temperature {_shown(self.temperature)}")
        if self.top_k is not None:
            steps.append(f"cut to its {_shown(self.top_k)} likeliest tokens")
        if self.top_p is not None:
            steps.append(f"cut to its top-p mass of {_shown(self.top_p)}")
        if not steps:
            return base
        return f"{base} {listed(steps)}" if base in ("q", "p") else f"{base}, {listed(steps)}"


class ScipyFamily(Family, name="scipy"):
    name: str  # of a distribution in scipy.stats
    parameters: dict[str, float] = Field(default_factory=dict)

    def build(self, context: Context) -> DistributionLike:
        known = _scipy_parameters(self.name)
        if unknown := [key for key in self.parameters if key not in known]:
            cure = checks.suggestion(unknown[0], known)
            raise ValueError(f"unknown parameter {unknown[0]!r} of {self.name}: {cure}")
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

    def words(self, other: str) -> str:
        given = {key: _shown(value) for key, value in self.parameters.items()}
        # A swept parameter may be its own symbol, as in gamma(a).
        values = ", ".join(key if v == key else f"{key} = {v}" for key, v in given.items())
        return f"SciPy's {self.name}({values})" if values else f"SciPy's {self.name}"

    @classmethod
    def sweepable(cls, table: dict[str, Any]) -> list[KeyPath]:
        return [("parameters", key) for key in _scipy_parameters(table.get("name"))]


class MixtureFamily(Family, name="mixture"):
    components: Annotated[list[Any], Field(max_length=100)]
    weights: list[float] | None = None  # equal by default; they need not sum to 1

    def build(self, context: Context) -> Distribution:
        if not self.components:
            raise ValueError("components is empty: give at least one")
        components = []
        for index, one in enumerate(self.components):
            with under(f"components.{index}"):
                components.append(context.find(one))
        weights = np.ones(len(components)) if self.weights is None else self.weights
        return Mixture(components, weights)

    def words(self, other: str) -> str:
        parts = listed([described(one, other) for one in self.components or ()], _MOST_LISTED)
        weights = f"weights {_shown(self.weights)}" if self.weights else "equal weights"
        return f"a mixture of {parts} with {weights}"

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
        cure = f"did you mean {' or '.join(map(repr, close))}?" if close else "try 't' or 'beta'"
        problem = f"{name!r} is not a distribution of one variable in scipy.stats"
        raise ValueError(f"name: {problem}: {cure}")
    family = _scipy_families()[name]
    shapes = (family.shapes or "").replace(",", " ").split()
    return [*shapes, "loc", "scale"] if hasattr(family, "pdf") else [*shapes, "loc"]


def _log_gammas(concentration: float, shape: tuple[int, ...], seed: int) -> Floats:
    """Draw in log space, by G(a) = G(a + 1) × U^(1/a): for a small a, G itself underflows."""
    rng = np.random.default_rng(seed)
    boosted = np.log(rng.gamma(concentration + 1, size=shape))
    return np.asarray(boosted - rng.exponential(size=shape) / concentration)


@functools.cache
def _recorded_distributions() -> Floats:
    with np.load(EXAMPLE) as file:
        return np.asarray(file["next_token_logprobs"])
