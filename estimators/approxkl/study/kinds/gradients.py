"""`kind = "gradients"`: each penalty's exact gradient, against that of KL(q‖p)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Annotated

import numpy as np

from approxkl.catalog.estimator import Estimator
from approxkl.catalog.frameworks import RECIPES
from approxkl.catalog.selection import as_estimator, as_estimators
from approxkl.distributions.base import Pair
from approxkl.distributions.categorical import CategoricalPair
from approxkl.distributions.pairing import pair_of
from approxkl.simulation.jobs import Job, Row
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.study.kind import PairStudy, View
from approxkl.study.kinds import gradients_figures as gradients
from approxkl.study.lineup import Lineup
from approxkl.study.schema import one_of, under
from approxkl.training.gradients import Penalty, angle_between, expected_gradient, gradient_moments


class GradientsStudy(PairStudy):
    recipes: list[Annotated[str, one_of("recipe", RECIPES)]] = [
        name for name, recipe in RECIPES.items() if recipe.placement != "monitor"
    ]

    def admit(self, estimator: Estimator) -> None:
        Penalty.of(estimator, "loss")

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        estimators = {**as_estimators(["k1", "k2", "k3"]), **lineup.estimators}
        penalties = [
            ({"penalty": f"{title} {words}"} | one.columns, Penalty(one, *use))
            for (use, words), (title, one) in product(gradients.USES.items(), estimators.items())
        ] + [
            (
                {"penalty": name, "estimator": RECIPES[name].estimator},
                Penalty.of(as_estimator(name)),
            )
            for name in dict.fromkeys(self.recipes)
        ]
        for _, point in self.points():
            with under(point.where):
                if not isinstance(point.pair, CategoricalPair) or not 0 < point.pair.kl < np.inf:
                    raise ValueError(
                        "gradients need a categorical pair whose KL is finite and above 0"
                    )
                gradient_moments(point.pair, penalties[0][1])  # refuses a bad sampler
            yield Job.of(partial(_rows, point.pair, penalties), point.columns)

    def views(self, results: Results) -> list[View]:
        return [
            partial(gradients.choices, recipes=self.recipes, names=gradients.names_of(results)),
            partial(gradients.by_recipe, recipes=self.recipes),
            partial(gradients.varied, recipes=self.recipes),
            self.tables,
        ]

    def tables(self, results: Results) -> Presentation:
        printed = results.table.drop(columns=["estimator", "placement", "weight"])
        sheets = self.sheets(replace(results, table=printed), ["true_kl", "penalty"])
        return replace(gradients.headline(results, self.recipes), sheets=sheets)


@np.errstate(all="ignore")
def _rows(pair: Pair, penalties: list[tuple[Row, Penalty]]) -> list[Row]:
    true = expected_gradient(pair.q, pair.p, "k1", placement="reward")
    size, staleness, rows = np.linalg.norm(true), pair_of(pair.sampler, pair.q).kl, []
    for columns, penalty in penalties:
        mean, variance = gradient_moments(pair, penalty)
        has_cap = penalty.estimator.recipe and penalty.estimator.recipe.k2_weight_cap
        rows.append(
            columns
            | {
                "placement": penalty.placement,
                "weight": penalty.weight or ("capped" if has_cap else "none"),
                "true_kl": pair.kl,
                "staleness": staleness,  # KL(sampler‖q)
                "relative_bias": round(float(np.linalg.norm(mean - true) / size), 10),
                "angle": angle_between(mean, true),
                "relative_variance": variance.sum() / size**2,
            }
        )
    return rows
