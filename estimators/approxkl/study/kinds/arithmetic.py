"""`kind = "arithmetic"`: formulas and bounds in each floating-point type, on the same draws."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.functions import evaluate
from approxkl.catalog.recipes import FORMS, Recipe
from approxkl.catalog.selection import as_estimator
from approxkl.distributions.base import (
    UNKNOWN,
    Pair,
    stream_key,
)
from approxkl.simulation import scores
from approxkl.simulation.jobs import Job, Row, stream
from approxkl.simulation.moments import tally
from approxkl.simulation.residues import without_residues
from approxkl.study.families import Positive
from approxkl.study.figures.results import CURVES, Results
from approxkl.study.files import Presentation
from approxkl.study.kind import PairStudy, View
from approxkl.study.kinds import arithmetic_figures as arithmetic
from approxkl.study.kinds.moments.curves import curves, exact_row
from approxkl.study.lineup import Lineup
from approxkl.study.schema import SEVERAL, Keys, one_of, under, whole

TYPES = ("float64", "float32", "bfloat16", "float16")
# What is rounded to the type before the formula sees it.
INPUTS = ("log-ratio", "log-probs")
_MOST_NUMBERS = 10**7
_SEQUENCES = 200  # for the product of probabilities


class Formula(Keys):
    name: str
    form: Annotated[str, one_of("form", FORMS)] = "stable"
    clip: Positive | None = None
    clamp: Positive | None = None


class ArithmeticStudy(PairStudy):
    formulas: Annotated[list[Formula], SEVERAL, Field(max_length=12)]
    types: Annotated[list[Annotated[str, one_of("type", TYPES)]], SEVERAL] = list(TYPES)
    inputs: Annotated[list[Annotated[str, one_of("input", INPUTS)]], SEVERAL] = ["log-ratio"]
    samples: Annotated[int, whole(2, _MOST_NUMBERS)] = 100_000
    measures: Annotated[list[Annotated[str, one_of("measure", arithmetic.MEASURES)]], SEVERAL] = [
        "negative",
        "zero",
        "rounding",
    ]
    lengths: list[Annotated[int, whole(1, 10_000)]] = []

    def admit(self, estimator: Estimator) -> None:
        estimator.require_per_draw("a study of arithmetic")

    def _estimators(self) -> dict[str, Estimator]:
        return {
            one.name: as_estimator(Recipe(one.name, form=one.form, clip=one.clip, clamp=one.clamp))
            for one in self.formulas
        }

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        formulas = self._estimators()
        if len(formulas) < len(self.formulas) or formulas.keys() & {*lineup.titles, "product"}:
            raise ValueError("formulas: give each its own name, and none the name 'product'")
        estimators, previous = {**formulas, **lineup.estimators}, None
        for keys, point in self.points():
            draws = max(self.samples, _SEQUENCES * max(self.lengths, default=0))
            with under(point.where):
                checks.count(
                    "samples × dimension", draws * point.pair.width, most=5 * _MOST_NUMBERS
                )
            yield Job.of(partial(self._formulas, point.pair, estimators), point.columns)
            if self.lengths and keys is not previous:  # at the pair's first point
                yield Job.of(partial(self._products, point.pair), point.columns)
            previous = keys

    @np.errstate(all="ignore")
    def _formulas(self, pair: Pair, estimators: dict[str, Estimator]) -> list[Row]:
        rng = stream(self.seed, stream_key(pair.q, pair.p))
        counts = None
        if pair.counts_pay(self.samples):
            draws, counts = pair.count(rng, self.samples, 1)
        else:
            draws = pair.draw(rng, self.samples, True)
        assert draws.logprobs
        given = {
            "log-ratio": (np.zeros_like(draws.log_ratio), draws.log_ratio),
            "log-probs": draws.logprobs,
        }

        def share(name: str, hits: Floats) -> Row:
            return scores.share(
                name, hits.sum() if counts is None else counts[0, hits].sum(), self.samples
            )

        @cache  # each is a quadrature, and the types have only three limits among them
        def chance_above(limit: float) -> float:
            room = Estimator("the room below overflow", lambda draws: limit - draws.log_ratio)
            return (pair.summary(room) or UNKNOWN).prob_negative

        rows = []
        for one in estimators.values():
            exact, unrounded = pair.summary(one) or UNKNOWN, one.values(draws)
            stable = (one.unrounded or one).function
            assert stable
            for inputs in self.inputs:
                ideal = evaluate(stable, *given[inputs])
                if not one.recipe and not np.allclose(ideal, unrounded, equal_nan=True):
                    continue  # it needs more than the log-ratio
                for kind in self.types:
                    values = _in_type(one, given[inputs], _dtype(kind))
                    if values is None:
                        continue
                    if inputs == "log-ratio":  # so that only the formula's own loss is counted
                        zero, log_ratio = given[inputs]
                        stored = log_ratio.astype(_dtype(kind)).astype(float)
                        ideal = evaluate(stable, zero, stored)
                    row = {
                        "inputs": inputs,
                        "type": kind,
                        **one.columns,
                        "samples": self.samples,
                    }
                    row |= without_residues(
                        scores.of_values(tally(values[None], counts)[0], exact, pair.kl)
                    )
                    rounding = scores.of_values(
                        tally((values - ideal)[None], counts)[0], UNKNOWN, 0.0
                    )
                    row |= {
                        "rounding_error": rounding["mean"],
                        "rounding_error_se": rounding["bias_se"],
                    }
                    row |= share("zero_fraction", values == 0) | share(
                        "overflow_fraction", ~np.isfinite(values)
                    )
                    row |= {
                        "exact_overflow_fraction": _overflow(chance_above, one.recipe, _dtype(kind))
                    }
                    rows.append(row | {"exact_negative_fraction": math.nan})  # rounding decides it
        return rows

    @np.errstate(all="ignore")
    def _products(self, pair: Pair) -> list[Row]:
        """Multiply the probabilities of independent tokens, and add their logs, in each type."""
        rng = stream(self.seed, stream_key(pair.q), 1)
        draws = pair.q.sample((_SEQUENCES * max(self.lengths),), rng=rng)
        logprobs = pair.q.logprob(draws).reshape(_SEQUENCES, -1)
        rows = []
        for kind in self.types:
            product = np.exp(logprobs).astype(_dtype(kind)).cumprod(axis=1, dtype=_dtype(kind))
            total = logprobs.astype(_dtype(kind)).cumsum(axis=1, dtype=_dtype(kind))
            for length in self.lengths:
                row = {
                    "type": kind,
                    "estimator": "product",
                    "length": length,
                    "samples": _SEQUENCES,
                    "reliable": True,
                }
                row |= scores.share(
                    "zero_fraction", (product[:, length - 1] == 0).sum(), _SEQUENCES
                )
                rows.append(
                    row | {"log_overflow_fraction": (~np.isfinite(total[:, length - 1])).mean()}
                )
        return rows

    def with_derived_columns(self, results: Results) -> Results:
        return replace(results, table=arithmetic.with_rounded_mean(results.table))

    def side_tables(self, results: Results, lineup: Lineup) -> Mapping[str, pd.DataFrame]:
        if not {"bias", "spread"} & set(self.measures):
            return {}
        estimators = [*self._estimators().values(), *lineup.estimators.values()]

        def rows_at(pair: Pair, samples: int) -> list[Row]:
            return [row for one in estimators if (row := exact_row(pair, one, self.samples))]

        formulas = results.only(results.table["estimator"] != "product")
        return {CURVES: curves(formulas, self.by_name, rows_at)}

    def _figures(self, results: Results) -> arithmetic.Formulas:
        widened = [formula.name for formula in self.formulas if formula.form == "stable"]
        stale = [keys.name for keys in self.pairs if keys.sampler is not None]
        return arithmetic.Formulas(self.measures, widened, stale, self.inputs[0]).named(results)

    def views(self, results: Results) -> list[View]:
        figures = self._figures(results)
        storage = [arithmetic.storage] * (len(self.inputs) > 1)
        return [figures.show, *storage, arithmetic.underflow, figures.varied, self.tables]

    def tables(self, results: Results) -> Presentation:
        is_product = results.table["estimator"] == "product"
        sheets = self.sheets(results.only(~is_product), ["samples", "inputs", "type", "estimator"])
        sheets += self.sheets(results.only(is_product), ["samples", "estimator", "type", "length"])
        return replace(self._figures(results).headline(results), sheets=sheets)


def _dtype(name: str) -> Any:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, and is slow to load)

    return np.dtype(name)


def _in_type(estimator: Estimator, given: tuple[Floats, Floats], dtype: Any) -> Floats | None:
    assert estimator.function
    try:
        return evaluate(estimator.function, given[0].astype(dtype), given[1].astype(dtype))
    except ValueError:
        if dtype.name == "bfloat16" and not estimator.recipe:
            return None  # few libraries take it
        raise


def _overflow(chance_above: Callable[[float], float], recipe: Recipe | None, dtype: Any) -> float:
    """Return the chance that exp overflows and no bound hides it."""
    if recipe is None or recipe.estimator != "k3":
        return math.nan
    is_widened = recipe.float32 or (recipe.form == "stable" and dtype.itemsize == 2)
    largest = np.nextafter(*np.array([np.inf, 0], np.float32 if is_widened else dtype))
    limit = math.log(float(largest))
    if recipe.clamp or (recipe.clip or math.inf) < limit:
        return 0.0
    return chance_above(limit)
