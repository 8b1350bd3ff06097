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
class View:
    show: Callable[[Results], Presentation]
    columns: Callable[[Pair, Estimator, Row], Row] = lambda *_: {}  # exact ones that it adds
    _: KW_ONLY
    pair_columns: Callable[[Pair], Row] = lambda pair: {}  # on a point's first row alone
    side_tables: Mapping[str, Callable[[Results, Pairs, Estimators], Iterable[Row]]] = field(
        default_factory=dict
    )
    samples_again: bool = False  # whether those take draws of their own
    curves: Literal["", "sweeps", "sizes"] = ""  # what its exact lines run along
    needs_replicates: bool = False
    needs_estimators: tuple[str, ...] = ()


VIEWS = {
    "bias": View(draws.bias, curves="sweeps"),
    "spread": View(
        draws.spread, curves="sweeps", side_tables={draws.CROSSINGS: side_tables.crossings}
    ),
    "sign": View(draws.sign, curves="sweeps"),
    "values": View(
        draws.values, samples_again=True, side_tables={draws.HISTOGRAMS: side_tables.histograms}
    ),
    "rmse": View(batches.rmse, columns.exact_rmse, curves="sizes", needs_replicates=True),
    "coverage": View(batches.coverage, needs_replicates=True),
    "negative-batches": View(
        batches.negative_batches,
        columns.exact_negative_batches,
        curves="sizes",
        needs_replicates=True,
    ),
    "finite-batches": View(
        batches.finite_batches, columns.exact_finite_batches, curves="sweeps", needs_replicates=True
    ),
    "best": View(batches.best, columns.exact_rmse),
    "map": View(maps.error_map, columns.exact_rmse),
    "scoreboard": View(scoreboard.scoreboard, columns.exact_rmse, needs_replicates=True),
    "draws-needed": View(batches.draws_needed, columns.exact_draws_needed, curves="sweeps"),
    "mse-ratio": View(batches.mse_ratio, needs_replicates=True),
    "auto": View(
        intervals.along_sweeps, needs_replicates=True, needs_estimators=("k1", "k3", "auto")
    ),
    "tangent": View(tangent.show),
    "published": View(published.show),
    "mean": View(targets.mean, columns.exact_mean, curves="sweeps"),
    "directions": View(targets.directions, columns.swapped_kl, curves="sweeps"),
    "surprisal": View(targets.surprisal, side_tables={targets.OUTCOMES: side_tables.outcomes}),
    "sequence-gradient": View(
        targets.sequence_gradient, curves="sweeps", pair_columns=columns.token_gradient
    ),
    "aggregates": View(
        aggregates.show, samples_again=True, side_tables={aggregates.TABLE: side_tables.aggregates}
    ),
}
