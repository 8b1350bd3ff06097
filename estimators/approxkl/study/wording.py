"""A config's distributions and parameters, in the words and symbols of a caption."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from approxkl._core.text import listed
from approxkl.study.grids import plain

Table: TypeAlias = Mapping[str, Any]

# By key: its words, in which {} stands for the side that it belongs to, and its symbol.
_PARAMETERS = {
    "mean": ("{}mean", "μ"),
    "std": ("{}standard deviation", "σ"),
    "dimension": ("dimension", "d"),
    "correlation": ("{}correlation", "ρ"),
    "prob": ("{}chance of one token", "θ"),
    "size": ("vocabulary size", "V"),
    "exponent": ("Zipf exponent", "s"),
    "concentration": ("{}concentration", "α"),
    "scale": ("noise on {}logits", "ε"),
    "temperature": ("{}temperature", "T"),
    "top_k": ("top-k cut", "k"),
    "top_p": ("top-p cut", "P"),
    "max_length": ("longest sequence", "L"),
    "stop": ("{}chance to stop", "h"),
    "index": ("position", "i"),
    "seed": ("{}seed", "j"),
    "weights": ("{}weight of component {number}", "w"),
}
_SCIPY_PARAMETERS = {
    "loc": ("{}location", "μ"),
    "scale": ("{}scale", "σ"),
    "df": ("{}degrees of freedom", "ν"),
    "mu": ("{}mean", "μ"),
}
_OWNERS = {"q": "q's ", "p": "p's ", "sampler": "the sampler's "}
_MOST_LISTED = 5  # numbers of a list that a caption spells out


def parameter_words(path: str) -> tuple[str, str]:
    """Return the words and the symbol for a swept parameter, such as "p.mean"."""
    *parents, key = path.split(".")
    number = ""
    if key.isdigit() and parents:
        number, key = str(int(key) + 1), parents.pop()
    is_scipy = "parameters" in parents or key not in _PARAMETERS
    other = "{}" + key.replace("_", " ").replace("{", "{{").replace("}", "}}"), key[:1]
    words, symbol = (_SCIPY_PARAMETERS if is_scipy else _PARAMETERS).get(key, other)
    if (
        "components" in parents[:-1]
        and (index := parents[parents.index("components") + 1]).isdigit()
    ):
        words += f" in component {int(index) + 1}"
    return words.format(_OWNERS.get(parents[0], "") if parents else "", number=number), symbol


def describe_pair(sides: Mapping[str, Any], varying: list[str]) -> str:
    """Describe sides whose swept values have been replaced by symbols."""
    text = f"q is {_described(sides['q'], 'p')}, and p is {_described(sides['p'], 'q')}"
    if "sampler" in sides:
        text += f"; the draws come from {_described(sides['sampler'], 'q')}"
    return text + f", as {listed(varying)} {'varies' if len(varying) == 1 else 'vary'}" * bool(
        varying
    )


def _described(side: Any, other: str) -> str:
    """`other` is the side that it is made from, unless it says."""
    if side is None or isinstance(side, str):
        return side or other
    if not isinstance(side, Mapping) or "family" not in side:
        kind = side.get("object") if isinstance(side, Mapping) else object_name(side)
        return f"a {kind} given from Python"
    keys = {key: value for key, value in side.items() if key != "family"}
    if describe := _FAMILIES.get(side["family"]):
        return describe(keys, other)
    return f"{side['family']}({_settings(keys)})"


def object_name(distribution: Any) -> str:
    return type(getattr(distribution, "_given", distribution)).__name__


def _value(value: Any) -> str:
    if isinstance(value, list):
        is_short = len(value) <= _MOST_LISTED and not any(isinstance(one, list) for one in value)
        return f"({', '.join(map(_value, value))})" if is_short else "as in the config"
    return plain(value) if isinstance(value, int | float) and abs(value) < 1e300 else str(value)


def _settings(keys: Table) -> str:
    return ", ".join(f"{key} = {_value(value)}" for key, value in keys.items())


def _squared(std: Any) -> str:
    return "1" if std == 1 else f"{_value(std)}²"


def _multivariate(keys: Table, other: str) -> str:
    text = "a Gaussian" + f" in {_value(keys.get('dimension'))} dimensions" * ("dimension" in keys)
    spread = (
        "the config's covariance"
        if "cov" in keys
        else f"standard deviation {_value(keys.get('std', 1))}"
    )
    parts = [f"mean {_value(keys.get('mean', 0))}", spread]
    parts += [f"correlation {_value(keys.get('correlation'))}"] * bool(keys.get("correlation"))
    return f"{text} with {listed(parts)}"


def _categorical(keys: Table, other: str) -> str:
    key, given = next(iter(keys.items()), ("probs", ""))
    what = "logits" if key == "logits" else "probabilities"
    return f"categorical with {what} {f'from {given}' if isinstance(given, str) else _value(given)}"


def _markov(keys: Table, other: str) -> str:
    chain = "the config's Markov chain"
    if "size" in keys:
        chain = (
            f"a random Markov chain on {_value(keys['size'])} tokens that stops with chance "
            f"{_value(keys.get('stop', 0.05))}"
        )
    return f"{chain}, cut at {_value(keys.get('max_length'))} tokens"


def _tempered(keys: Table, other: str) -> str:
    steps = [f"at temperature {_value(keys.get('temperature'))}"] * (
        keys.get("temperature", 1) != 1
    )
    steps += [f"cut to its {_value(keys.get('top_k'))} likeliest tokens"] * ("top_k" in keys)
    steps += [f"cut to its top-p mass of {_value(keys.get('top_p'))}"] * ("top_p" in keys)
    base = _described(keys.get("of"), other)
    return f"{base}{',' * (len(base) > 1)} {listed(steps)}" if steps else base


def _scipy(keys: Table, other: str) -> str:
    given = keys.get("parameters", {}).items()
    values = ", ".join(key if value == key else f"{key} = {_value(value)}" for key, value in given)
    return f"SciPy's {keys.get('name')}" + f"({values})" * bool(values)


def _mixture(keys: Table, other: str) -> str:
    parts = listed([_described(one, other) for one in keys.get("components", ())], _MOST_LISTED)
    weights = f"weights {_value(keys['weights'])}" if keys.get("weights") else "equal weights"
    return f"a mixture of {parts} with {weights}"


_FAMILIES: dict[str, Callable[[Table, str], str]] = {
    "normal": lambda k, _: f"N({_value(k.get('mean', 0))}, {_squared(k.get('std', 1))})",
    "multivariate-normal": _multivariate,
    "categorical": _categorical,
    "bernoulli": lambda k, _: f"Bernoulli({_value(k.get('prob'))})",
    "dirichlet": lambda k, _: (
        f"one Dirichlet({_value(k.get('concentration', 1))}) draw on {_value(k.get('size'))} tokens"
    ),
    "zipf": lambda k, _: f"Zipf({_value(k.get('exponent', 1))}) on {_value(k.get('size'))} tokens",
    "next-token": lambda k, _: (
        f"SmolLM2-135M{'-Instruct' * (k.get('model') == 'policy')} at recorded position "
        f"{_value(k.get('index', 0))}"
    ),
    "markov": _markov,
    "perturbed": lambda k, other: (
        f"{_described(k.get('of'), other)} with N(0, {_squared(k.get('scale'))}) noise on "
        "its logits"
    ),
    "tempered": _tempered,
    "scipy": _scipy,
    "mixture": _mixture,
}
