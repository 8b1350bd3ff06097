"""A config's `[[pairs]]`: two distributions, perhaps a sampler, and a grid of their parameters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from approxkl._core import checks
from approxkl.distributions.base import Distribution, Pair, stream_key
from approxkl.distributions.pairing import as_distribution, pair_of
from approxkl.simulation.jobs import Row
from approxkl.study.family import Context, KeyPath, family_of
from approxkl.study.grids import Grid
from approxkl.study.schema import SEVERAL, Keys, under
from approxkl.study.sweeps import Sweep
from approxkl.study.wording import describe_pair, object_name, parameter_words

MAX_POINTS = 10_000
_SIDES = ("q", "p", "sampler")


def _table_or_object(side: Any) -> Any:
    if isinstance(side, str | int | float | list):
        raise ValueError(f"it must be a table, such as {{ family = 'normal' }}, not {side!r:.60}")
    return side if isinstance(side, dict) else as_distribution(side, "it")


Side: TypeAlias = Annotated[Any, AfterValidator(_table_or_object)]
Sampler: TypeAlias = Annotated[
    Any,
    AfterValidator(lambda side: side if side is None or side == "p" else _table_or_object(side)),
]


class Published(Keys):
    bias: float  # over the KL
    std: float


@dataclass(frozen=True)
class Point:
    """A pair at one place in its grid."""

    columns: Row  # that identify it in a table
    where: str  # in the config
    pair: Pair


class PairKeys(Keys):
    name: str = ""
    q: Side
    p: Side
    sampler: Sampler = None
    sweep: Annotated[list[Sweep], SEVERAL] | None = None
    true_kl: Annotated[float, Field(ge=0)] | None = None
    published: dict[str, Published] = Field(default_factory=dict)
    _folder: Path = PrivateAttr(Path())

    @model_validator(mode="after")
    def _is_one_grid(self) -> Self:
        size = math.prod(len(sweep.grid()) for sweep in self.sweep or ())
        checks.count("the number of points in the sweep", size, most=MAX_POINTS)
        if self.true_kl is not None and self.sweep:
            raise ValueError("one true_kl cannot hold over a sweep: write a pair for each value")
        if any(sweep.axis == "kl" for sweep in (self.sweep or ())[1:]):
            raise ValueError("only the first sweep is on x, so only it can have axis = 'kl'")
        return self

    def located(self, folder: Path) -> Self:
        keys = self.model_copy()
        keys._folder = folder
        return keys

    @property
    def grid(self) -> Grid:
        axes = [sweep.as_axis() for sweep in self.sweep or ()]
        symbols = [axis.symbol for axis in axes]
        primes = ["′" * symbols[:at].count(one) * bool(one) for at, one in enumerate(symbols)]
        axes = [replace(a, symbol=a.symbol + more) for a, more in zip(axes, primes, strict=True)]
        return Grid(self.name, axes)

    @property
    def description(self) -> str:
        symbols, varying = dict[str, Any](), []
        for sweep, axis in zip(self.sweep or (), self.grid.axes, strict=True):
            symbol = axis.symbol or parameter_words(sweep.parameter)[1]
            symbols[axis.column] = symbol = symbol + "′" * list(symbols.values()).count(symbol)
            varying.append(axis.symbol or f"{symbol} ({axis.label})")
        return describe_pair(self._sides(symbols), varying)

    def at(self, place: Mapping[str, float]) -> Point:
        """Build the pair, given a value for each of the grid's columns."""
        columns: Row = {"pair": self.name}
        where = f"pair {self.name!r}"
        if self.sweep:
            columns |= {"parameter": self.sweep[0].column, **place}
            where += " at " + ", ".join(f"{s.parameter} = {place[s.column]:g}" for s in self.sweep)
        with under(where):
            sides = self._sides(place)
            context = Context(sides, self._folder)
            built = {name: context.side(name) for name in sides}
            return Point(columns, where, pair_of(**built, true_kl=self.true_kl))

    def resolved(self) -> Row:
        """Return the keys with every default filled in, as they are at the grid's start."""
        sides = self._sides(self.grid.places()[0])
        keys = {"name": self.name} | {name: _with_defaults(side) for name, side in sides.items()}
        if sweeps := [sweep.resolved() for sweep in self.sweep or ()]:
            keys["sweep"] = sweeps if len(sweeps) > 1 else sweeps[0]
        return keys | self.model_dump(include={"true_kl", "published"}, exclude_none=True)

    def data_files(self) -> dict[str, Path]:
        tables = [part for _, part in self._parts() if isinstance(part, dict)]
        names = [name for table in tables for name in family_of(table).files(table)]
        return {name: self._folder / name for name in names}

    def holds_objects(self) -> bool:
        return any(not isinstance(part, dict | str) for _, part in self._parts())

    def _parts(self) -> list[tuple[KeyPath, Any]]:
        """Return each side, and each distribution within one, with its path."""
        parts: list[tuple[KeyPath, Any]] = [((name,), getattr(self, name)) for name in _SIDES]
        for path, part in parts:
            if _is_table(part):
                with under(_dotted(path)):
                    parts += [(path + at, one) for at, one in family_of(part).parts(part).items()]
        return [(path, part) for path, part in parts if part is not None]

    def _sides(self, place: Mapping[str, float]) -> dict[str, Any]:
        sides = {name: getattr(self, name) for name in _SIDES if getattr(self, name) is not None}
        known = {
            _dotted(path + key): path + key
            for path, part in (self._parts() if self.sweep else ())
            if _is_table(part)
            for key in family_of(part).sweepable(part)
        }
        free = dict(known)
        for sweep in self.sweep or ():
            targets = [name for name, path in known.items() if sweep.parameter in (name, path[-1])]
            if not targets:
                cure = checks.suggestion(sweep.parameter, known) if known else "there is none"
                if self.holds_objects():
                    cure += ". An object cannot be swept: write it as a table with a family"
                raise ValueError(f"sweep.parameter: unknown parameter {sweep.parameter!r}: {cure}")
            for name in targets:
                if name not in free:
                    raise ValueError(f"sweep: {name} is swept twice: drop one")
                sides = _with(sides, free.pop(name), place[sweep.column])
        return sides


def _is_table(part: Any) -> bool:
    """In a manifest, a table with no family stands for an object."""
    return isinstance(part, dict) and set(part) != {"object", "hash"}


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _with(tree: Any, path: KeyPath, value: Any) -> Any:
    """Return nested tables with one value set. Long lists that are not on the path are shared."""
    if not path:
        return value
    copied: Any = tree.copy() if isinstance(tree, dict | list) else {}
    inner = copied[path[0]] if isinstance(tree, list) else copied.get(path[0])
    copied[path[0]] = _with(inner, path[1:], value)
    return copied


def _with_defaults(side: Any) -> Any:
    if isinstance(side, str):
        return side
    if not isinstance(side, dict):  # no file can name an object, so it is only identified
        one: Distribution = as_distribution(side)
        return {"object": object_name(one), "hash": f"{stream_key(one):x}"}
    family = family_of(side)
    keys = {key: value for key, value in family.read(side) if value is not None}
    for path, part in family.parts(side).items():
        keys = _with(keys, path, _with_defaults(part))
    return keys
