"""`Family`: how a config's table becomes a distribution. `families.py` has ours."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np

from approxkl._core import checks
from approxkl.distributions.base import Distribution
from approxkl.distributions.categorical import MAX_VOCABULARY
from approxkl.distributions.pairing import DistributionLike, as_distribution
from approxkl.study.schema import Keys, under

KeyPath: TypeAlias = tuple[str | int, ...]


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
    family: str

    def __init_subclass__(cls, name: str, **options: Any) -> None:
        super().__init_subclass__(**options)
        FAMILIES[name] = cls

    def build(self, context: Context) -> DistributionLike:
        raise NotImplementedError

    # These three look at a table before it is checked, since a sweep may yet fill it in.

    @classmethod
    def sweepable(cls, table: dict[str, Any]) -> list[KeyPath]:
        return [(key,) for key in sorted(cls.model_fields.keys() - {"family", "of"})]

    @classmethod
    def parts(cls, table: dict[str, Any]) -> dict[KeyPath, Any]:
        """Return the distributions that it is made from."""
        return {("of",): table["of"]} if table.get("of") is not None else {}

    @classmethod
    def files(cls, table: dict[str, Any]) -> list[str]:
        return [table[key] for key in ("probs", "logits") if isinstance(table.get(key), str)]


FAMILIES: dict[str, type[Family]] = {}


def family_of(table: dict[str, Any]) -> type[Family]:
    if "family" not in table:
        raise ValueError(f"family is missing: choose from {', '.join(FAMILIES)}")
    with under("family"):
        return FAMILIES[checks.choice("family", table["family"], FAMILIES)]
