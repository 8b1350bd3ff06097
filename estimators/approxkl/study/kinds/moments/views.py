"""The figures that a `moments` study can ask for. A new one is a function and a line here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from approxkl.catalog.estimator import Estimator
from approxkl.distributions.base import Pair
from approxkl.simulation.jobs import Row
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.study.kinds.moments import (
    aggregates,
    batches,
    columns,
    draws,
    maps,
    published,
    scoreboard,
    side_tables,
    tangent,
    targets,
)
from approxkl.study.kinds.moments import auto as intervals
from approxkl.study.kinds.moments.side_tables import Estimators, Pairs


@dataclass(frozen=True)
class Figure:
    show: Callable[[Results], Presentation]
    columns: Callable[[Pair, Estimator, Row], Row] = lambda *_: {}  # exact ones that it adds
    _: KW_ONLY
    pair_columns: Callable[[Pair], Row] = lambda pair: {}  # on a point's first row alone
    side_tables: Mapping[str, Callable[[Results, Pairs, Estimators], Iterable[Row]]] = field(
        default_factory=dict
    )
    curves: Literal["", "sweeps", "sizes"] = ""  # what its exact lines run along
    needs_replicates: bool = False
    needs_estimators: tuple[str, ...] = ()


VIEWS = {
    "bias": Figure(draws.bias, curves="sweeps"),
    "spread": Figure(
        draws.spread, curves="sweeps", side_tables={draws.CROSSINGS: side_tables.crossings}
    ),
    "sign": Figure(draws.sign, curves="sweeps"),
    "values": Figure(draws.values, side_tables={draws.HISTOGRAMS: side_tables.histograms}),
    "rmse": Figure(batches.rmse, columns.exact_rmse, curves="sizes", needs_replicates=True),
    "coverage": Figure(batches.coverage, needs_replicates=True),
    "negative-batches": Figure(
        batches.negative_batches,
        columns.exact_negative_batches,
        curves="sizes",
        needs_replicates=True,
    ),
    "finite-batches": Figure(
        batches.finite_batches, columns.exact_finite_batches, curves="sweeps", needs_replicates=True
    ),
    "best": Figure(batches.best, columns.exact_rmse),
    "map": Figure(maps.error_map, columns.exact_rmse),
    "scoreboard": Figure(scoreboard.scoreboard, columns.exact_rmse, needs_replicates=True),
    "draws-needed": Figure(batches.draws_needed, columns.exact_draws_needed, curves="sweeps"),
    "mse-ratio": Figure(batches.mse_ratio, needs_replicates=True),
    "auto": Figure(
        intervals.along_sweeps, needs_replicates=True, needs_estimators=("k1", "k3", "auto")
    ),
    "tangent": Figure(tangent.show),
    "published": Figure(published.show),
    "mean": Figure(targets.mean, columns.exact_mean, curves="sweeps"),
    "directions": Figure(targets.directions, columns.swapped_kl, curves="sweeps"),
    "surprisal": Figure(targets.surprisal, side_tables={targets.OUTCOMES: side_tables.outcomes}),
    "sequence-gradient": Figure(
        targets.sequence_gradient, curves="sweeps", pair_columns=columns.token_gradient
    ),
    "aggregates": Figure(aggregates.show, side_tables={aggregates.TABLE: side_tables.aggregates}),
}
