"""Checks of plain arguments, with messages that name the argument and say how to mend it."""

import difflib
import importlib
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal, TypeAlias, TypeVar, get_args

Option = TypeVar("Option", bound=str)

# Options that several functions share. A type serves the signature, and a tuple the check.
Aggregate: TypeAlias = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]
Placement: TypeAlias = Literal["loss", "reward", "monitor"]
Weight: TypeAlias = Literal["ratio", "detached", "unit"]

AGGREGATIONS: tuple[Aggregate, ...] = get_args(Aggregate)
PLACEMENTS: tuple[Placement, ...] = get_args(Placement)
WEIGHTS: tuple[Weight, ...] = get_args(Weight)


def number(name: str, value: Any, *, above: float = -math.inf, below: float = math.inf) -> float:
    """Return a finite number that lies strictly between the bounds."""
    if not _is_number(value) and getattr(value, "shape", None) == ():
        value = value.item()
    if _is_number(value) and above < float(value) < below:
        return float(value)
    bounds = {"above": above, "below": below}
    limits = [f" {word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound)]
    raise ValueError(f"{name} must be a finite number{' and'.join(limits)}, not {value!r}")


def count(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    """Return a whole number, which may be written like 1e6."""
    if not (_is_number(value) and least <= value < math.inf and value == int(value)):
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
    if value > most:
        raise ValueError(f"{name} is past the limit of {int(most):,}: lower it")
    return int(value)


def choice(name: str, value: Any, options: Iterable[Option]) -> Option:
    """Return the option meant, whatever its case, and whether written with hyphens or not."""
    by_key = {_plain(option): option for option in options}
    if isinstance(value, str) and _plain(value) in by_key:
        return by_key[_plain(value)]
    raise ValueError(f"unknown {name} {value!r}: {suggestion(str(value), by_key.values())}")


def suggestion(wrong: str, options: Iterable[str]) -> str:
    options = list(options)
    close = difflib.get_close_matches(wrong.lower(), options, n=1, cutoff=0.7)
    choices = f"choose from {', '.join(options)}"
    return f"did you mean {close[0]!r}? Otherwise {choices}" if close else choices


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import a module, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the {extra} extra ({error}). In a checkout: pip install '.[{extra}]'"
        ) from error


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _plain(text: str) -> str:
    return "".join(letter for letter in text.lower() if letter not in "-_ ")
