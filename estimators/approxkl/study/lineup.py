"""The estimators that one run of a study has: those of its config, and those that were added."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from approxkl.catalog.estimator import Estimator
from approxkl.catalog.probes import MILD
from approxkl.catalog.selection import Request, by_title
from approxkl.study.added import AddedEstimators
from approxkl.study.schema import under


@dataclass(frozen=True)
class Roster:
    """What figures must know of a run's estimators, as data that a manifest can hold."""

    varied: Mapping[str, str] = field(default_factory=dict)
    added: Sequence[str] = ()
    left_out: Sequence[str] = ()
    baseline: str | None = None
    is_changed: bool = False  # a bundled study got other estimators than its prose speaks of


@dataclass(frozen=True)
class Lineup:
    estimators: Mapping[str, Estimator]  # by title
    added: frozenset[str] = frozenset()  # the labels that the config does not list
    left_out: tuple[str, ...] = ()  # a sentence for each that cannot serve

    @classmethod
    def of(cls, listed: list[Any], added: AddedEstimators) -> "Lineup":
        with under("estimators"):
            own = [Request.of(one) for one in listed]
            requests = added.beside(own)
            estimators = by_title(requests)
            for one in estimators.values():
                if one.reads == "log-probs":  # so that a failure comes before any work
                    one.values(MILD if one.per_batch else MILD.map(lambda v: v.ravel()))
        names = {one.label for one in requests if not any(one.source == o.source for o in own)}
        return cls(estimators, frozenset(names))

    def serving(self, check: Callable[[Estimator], object]) -> "Lineup":
        """Leave out the added estimators that `check` refuses, since one run has many studies."""
        kept, reasons = {}, []
        for title, one in self.estimators.items():
            try:
                check(one)
                kept[title] = one
            except ValueError as error:
                if one.name not in self.added:
                    raise ValueError(f"estimators: {error}") from None
                reasons.append(f"Left out: {error}.")
        return replace(self, estimators=kept, left_out=tuple(reasons))

    @property
    def varied(self) -> dict[str, str]:
        """Return the columns of the parameters that were set, and those parameters' names."""
        return {f"{one.name}.{key}": key for one in self.estimators.values() for key in one.varied}

    @property
    def titles(self) -> dict[str, list[str]]:
        """Return the variants of each label."""
        labels = dict.fromkeys(one.name for one in self.estimators.values())
        return {n: [t for t, one in self.estimators.items() if one.name == n] for n in labels}
