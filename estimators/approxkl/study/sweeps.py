"""A config's `sweep`: one parameter of a pair, and the values to try."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from approxkl._core import checks
from approxkl.simulation.jobs import Row
from approxkl.simulation.scores import COLUMNS
from approxkl.study.families import WHOLE_KEYS
from approxkl.study.grids import Axis
from approxkl.study.schema import SEVERAL, Keys
from approxkl.study.wording import parameter_words

MAX_SWEEP = 1000
# A bare key of one of these names gets the column `sweep.KEY`, since results have its own.
RESULT_COLUMNS = {
    *COLUMNS,
    *("pair", "parameter", "setting", "point", "label", "warned", "coefficient"),
    *("inputs", "type", "length", "penalty", "placement", "weight", "staleness", "angle"),
    *("width", "unreliable", "unit", "weighted", "aggregate", "blind", "phrase", "key"),
}
Range = Annotated[list[float], Field(min_length=3, max_length=3)]


class Sweep(Keys):
    parameter: str  # such as "p.mean"; a bare key is set on every side that takes it
    values: Annotated[list[float], SEVERAL, Field(max_length=MAX_SWEEP)] | None = None
    geomspace: Range | None = None
    linspace: Range | None = None
    axis: Literal["parameter", "kl"] = "parameter"  # what figures put on x
    label: str | None = None  # for axes and findings

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if [self.values, self.geomspace, self.linspace].count(None) != 2:
            raise ValueError("give one of values, geomspace and linspace")
        if self.geomspace and not self.geomspace[0] * self.geomspace[1] > 0:
            raise ValueError("geomspace cannot reach or cross 0: use linspace")
        if ends := self.geomspace or self.linspace:
            checks.count("the count in [from, to, count]", ends[2], most=MAX_SWEEP)
        return self

    @property
    def is_whole(self) -> bool:
        return self.parameter.split(".")[-1] in WHOLE_KEYS

    def grid(self) -> list[float]:
        if self.values is not None:
            return [int(v) if self.is_whole and v == int(v) else v for v in self.values]
        first, last, count = self.geomspace or self.linspace or []
        values = (np.geomspace if self.geomspace else np.linspace)(first, last, int(count))
        # Twelve digits drop the rounding, which differs between machines.
        return list(
            dict.fromkeys(round(v) if self.is_whole else float(f"{v:.12g}") for v in values)
        )

    @property
    def column(self) -> str:
        return f"sweep.{self.parameter}" if self.parameter in RESULT_COLUMNS else self.parameter

    def as_axis(self) -> Axis:
        words, symbol = parameter_words(self.parameter)
        return Axis(
            self.column,
            self.label or words,
            self.grid(),
            symbol="" if self.label else symbol,
            is_by_kl=self.axis == "kl",
            is_whole=self.is_whole,
            is_ordered=self.parameter.split(".")[-1] not in ("index", "seed"),
        )

    def resolved(self) -> Row:
        keys = self.model_dump(include={"parameter", "axis", "label"}, exclude_none=True)
        return keys | {"values": self.grid()}
