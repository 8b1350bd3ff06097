"""What `compare` found, as data, as JSON and as text."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from approxkl._arrays import Floats
from approxkl._core.rounding import span
from approxkl._core.text import aligned, plural, printable, wrapped
from approxkl.auditing.result import for_json
from approxkl.inference.differences import Side
from approxkl.io.rollouts import Rollouts

JSON_VERSION = 1
Basis: TypeAlias = Literal["exact", "heads", "tokens"]
BASES = {"exact": "the exact KL", "heads": "the top log-probs", "tokens": "the drawn tokens"}


@dataclass(frozen=True)
class Compared:
    """One of the two KLs, from the same kind of input as their difference."""

    name: str
    value: float
    interval: tuple[float, float]
    clusters: int


class Detail(NamedTuple):
    """What a figure shows of one side."""

    rollouts: Rollouts
    counted: Floats
    values: Floats  # of each counted token, whose mean is the KL
    side: Side


@dataclass(frozen=True, repr=False)
class Comparison:
    """The second KL minus the first. Trust `interval` only if it is `reliable`."""

    value: float
    stderr: float
    interval: tuple[float, float]
    reliable: bool
    larger: Literal["first", "second"] | None  # None if undecided, or not reliable
    needed: int | None  # if undecided, about how many clusters on each side would settle it
    first: Compared
    second: Compared
    basis: Basis
    paired: int  # the clusters that both sides have
    same_tokens: bool
    unit: str  # what a cluster is: a "prompt", a "sequence" or a "draw"
    aggregate: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    details: tuple[Detail, ...] = field(default=(), compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `approxkl compare --json` prints. inf and NaN become None."""
        whole = {"version": JSON_VERSION} | asdict(replace(self, details=()))
        del whole["details"]
        return dict(for_json(whole))

    @property
    def verdict(self) -> str:
        names = [self.first.name, self.second.name]
        if self.larger:
            smaller, larger = names if self.larger == "second" else names[::-1]
            return f"The KL of {larger} is larger than that of {smaller}."
        said = f"The data cannot tell whether {names[0]} or {names[1]} has the larger KL"
        if not self.reliable:
            return f"{said}, since the interval is not reliable."
        if self.needed is None:
            return f"On these data, {names[0]} and {names[1]} have the same KL."
        more = plural(self.needed, self.unit)
        return f"{said}. If the difference is as estimated, about {more} would settle it."

    @property
    def method(self) -> str:
        counts, unit = (self.first.clusters, self.second.clusters), self.unit
        if self.paired == max(counts):
            pairing = f"paired by {unit}, of which there are {self.paired:,}"
            pairing += ", on the same tokens" if self.same_tokens else ""
        elif self.paired:
            pairing = f"paired on the {plural(self.paired, unit)} that both have"
            pairing += f", of {counts[0]:,} and {counts[1]:,}"
        else:
            pairing = "unpaired, since no prompt is known to be in both. They have "
            pairing += f"{counts[0]:,} and {counts[1]:,} independent prompts or sequences"
        return f"It is the {self.aggregate} in nats, from {BASES[self.basis]}, and {pairing}."

    def __repr__(self) -> str:
        rows = [["", "KL(q‖p)", "95% interval"]]
        sides = [(one.name, one.value, one.interval) for one in (self.first, self.second)]
        for name, value, (low, high) in [*sides, ("second minus first", self.value, self.interval)]:
            ends = span(low, value, high)
            rows.append([name, ends[1], f"{ends[0]} to {ends[2]}"])
        lines = [wrapped(self.verdict, 0), "", aligned(rows), "", wrapped(self.method, 0)]
        lines += [wrapped(f"note: {note}") for note in self.notes]
        lines += [wrapped(f"warning: {warning}") for warning in self.warnings]
        return printable("\n".join(lines))
