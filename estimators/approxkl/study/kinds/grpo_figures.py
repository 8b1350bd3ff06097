"""The figures and findings of a `grpo` study."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from approxkl._core.text import listed
from approxkl.plot.charts import MOST_PANELS, Chart, Panel, points
from approxkl.study.figures.measures import KL_LABEL
from approxkl.study.figures.parameters import along_parameters, thinned
from approxkl.study.figures.pivots import Pivot
from approxkl.study.figures.results import CURVES, Results, highest
from approxkl.study.files import Presentation
from approxkl.study.grids import plain, spread_over
from approxkl.tables.numbers import measurement, number, share

OPTIMA = "table-optima"  # a side table
TITLES = {False: "advantages centred only", True: "advantages also divided by their std"}
_RATIO = "KL ÷ the optimum's"
_FAR = 1.5  # a KL that differs from the optimum's by more than this factor has missed it


@dataclass(frozen=True)
class Training:
    task: str  # described for a caption
    sample: str

    def _chart(
        self, results: Results, name: str, what: str, panels: list[Panel], point: str = ""
    ) -> Chart:
        chart = results.chart(
            name, what, panels, point=point, distributions=self.task, sample=self.sample
        )
        if not (results.varied and panels):
            return chart
        uses = results.table.groupby(["label", "placement"])["penalty"].unique()
        return thinned(chart, [list(names) for names in uses])

    def frontier(self, results: Results) -> Presentation:
        optima, panels, penalties = results.side(OPTIMA), [], results.table["penalty"]
        if penalties.nunique() > MOST_PANELS:  # these two only show what no penalty does
            results = results.part(~penalties.isin(["none", "k1-loss"]))
        for name, rows in _final(results).groupby("penalty", sort=False):
            first = rows[rows["normalise"] == rows["normalise"].min()]
            is_end = rows.index.isin(first.index) & rows["beta"].isin(
                first["beta"].agg(["min", "max"])
            )
            is_told = is_end & (rows["beta"] > 0) & (first["kl"].max() > 3 * first["kl"].min())
            data = points(
                rows["normalise"].map(TITLES),
                rows["kl"],
                measured=rows["reward"],
                error=rows["reward_se"],
                x_error=rows["kl_se"],
                text=rows["beta"].map(lambda beta: f"β = {plain(beta)}").where(is_told),
                beta=rows["beta"],
                alone=True,
            )
            data = pd.concat([data, points("optimum", optima["kl"], exact=optima["reward"])])
            title = "no penalty" if name == "none" else name
            panels.append(
                Panel(title, data, KL_LABEL, "mean reward", xscale="log", yscale="linear")
            )
        what = (
            "Reward against KL after training, with a point for each β. The line is the optimum of "
            "reward − β·KL, which no policy can pass."
        )
        return Presentation([self._chart(results, "frontier", what, panels, _shortfall(results))])

    def by_beta(self, results: Results) -> Presentation:
        final, curves, panels = _penalised(results), results.side(CURVES), []
        for normalise, rows in final.groupby("normalise"):
            if len(curves) and not normalise:
                more = curves[curves["penalty"].isin(rows["penalty"])]
                more = more[more["beta"].between(rows["beta"].min(), rows["beta"].max())]
                rows = pd.concat(
                    [rows, more.assign(exact_ratio=more["predicted_kl"] / more["optimal_kl"])]
                )
            data = points(
                rows["penalty"],
                rows["beta"],
                exact=rows["exact_ratio"],
                measured=rows["ratio"],
                error=rows["ratio_se"],
            )
            panels.append(
                Panel(
                    TITLES[normalise],
                    data,
                    "the penalty's weight, β",
                    _RATIO,
                    xscale="log",
                    yscale="log",
                    levels={"the optimum": 1},
                )
            )
        what = "The KL after training, as a multiple of that at the optimum of reward − β·KL."
        what += " An exact line is the penalty's fixed point for small steps." * bool(
            final["exact_ratio"].notna().any()
        )
        point = _near_the_optimum(final)
        chart = self._chart(results, "kl-by-beta", what, panels, point)
        diverged = list(final["penalty"][final["kl"].isna()].unique())
        finding = f"Training diverged at some β under {listed(diverged)}." * bool(diverged)
        return Presentation([chart], [finding, point])

    def drift(self, results: Results) -> Presentation:
        free = results.table[results.table["penalty"] == "none"]
        if free.empty:
            return Presentation()
        data = points(
            free["normalise"].map(TITLES), free["batches"], measured=free["kl"], error=free["kl_se"]
        )
        ends = [
            f"{measurement(row['kl'], row['kl_se'])} nats with {TITLES[row['normalise']]}"
            for row in free[free["batches"] == free["batches"].max()].to_dict("records")
        ]
        finding = (
            f"In {free['batches'].max():,} batches, clipping alone lets the KL drift to "
            f"{listed(ends)}."
        )
        panel = Panel(
            "PPO's clip, with no penalty", data, "batches of training", KL_LABEL, yscale="linear"
        )
        what = "The KL from the reference under PPO's clip, with no penalty."
        return Presentation([self._chart(results, "drift", what, [panel], finding)], [finding])

    def varied(self, results: Results) -> Presentation:
        if not results.varied:
            return Presentation()
        table = _penalised(results)
        # An added estimator is used twice, so its use is part of its series' name.
        added = table["label"].astype(str) + "-" + table["placement"].astype(str)
        table = table.assign(label=table["penalty"].where(table["label"].isna(), added))
        drawn = replace(results, table=table).part(
            table["beta"].isin(spread_over(sorted(set(table["beta"])), 3))
        )
        groups = [
            (f"{TITLES[normalise]}, β = {plain(beta)}", rows)
            for (normalise, beta), rows in drawn.table.groupby(["normalise", "beta"])
        ]
        return along_parameters(
            drawn,
            groups,
            "kl",
            "The KL after training.",
            distributions=self.task,
            sample=self.sample,
        )

    def headline(self, results: Results) -> Presentation:
        table = _penalised(results).drop(columns="exact_ratio")
        if table.empty:
            table = _final(results).assign(advantages=lambda rows: rows["normalise"].map(TITLES))
            return Pivot("kl", ["advantages"], "penalty").headline(
                table, "The KL after training.", self.sample
            )
        table = table[table["beta"].isin(spread_over(sorted(set(table["beta"])), 4))]
        table = table.assign(advantages=np.where(table["normalise"], "normalised", "centred"))
        caption = "The KL after training, as a multiple of that at the optimum of reward − β·KL."
        # Errors differ a thousandfold among the cells, so the caption gives only the largest.
        error = share((table["ratio_se"] / table["ratio"]).max())
        pivot = Pivot("ratio", ["advantages", "beta"], "penalty", digits=2)
        sheet, _, numbers = pivot.sheet(table.drop(columns="ratio_se"))
        caption += f" The standard errors are at most {error} of the values." * bool(numbers)
        sheet = replace(sheet, caption=f"{caption} {self.sample}")
        return Presentation(headline=[sheet], numbers=numbers)


def with_ratios(table: pd.DataFrame) -> pd.DataFrame:
    known = table.reindex(columns=["optimal_kl", "predicted_kl"])
    per = known["optimal_kl"]
    return table.assign(
        ratio=table["kl"] / per,
        ratio_se=table["kl_se"] / per,
        exact_ratio=known["predicted_kl"] / per,
    )


def _final(results: Results) -> pd.DataFrame:
    return results.table[results.table["batches"] == results.table["batches"].max()]


def _penalised(results: Results) -> pd.DataFrame:
    return _final(results).query("beta > 0")


def _shortfall(results: Results) -> str:
    final, optima = _final(results).dropna(subset="kl"), results.side(OPTIMA).sort_values("kl")
    gap = np.interp(final["kl"], optima["kl"], optima["reward"]) - final["reward"]
    if not (
        worst := highest(final, gap.where(final["kl"].between(*optima["kl"].agg(["min", "max"]))))
    ):
        return ""
    name = "no penalty" if worst["penalty"] == "none" else worst["penalty"]
    return (
        f"For its KL, a policy gives up at most {number(max(worst['highest'], 0), 1)} in "
        f"reward, under {name}."
    )


def _near_the_optimum(final: pd.DataFrame) -> str:
    sentences = []
    for normalise, rows in final.dropna(subset="kl").groupby("normalise"):
        factor = (
            np.fmax(rows["ratio"], 1 / rows["ratio"]).groupby(rows["penalty"], sort=False).max()
        )
        near, far = list(factor.index[factor <= _FAR]), factor[factor > _FAR]
        clauses = [f"within a factor of {_FAR} of the optimum's under {listed(near)}"] * bool(near)
        misses = [f"{number(value, 2)} under {name}" for name, value in far.items()]
        clauses += [f"off by a factor of up to {listed(misses)}"] * bool(misses)
        sentences.append(f"With {TITLES[normalise]}, the KL ends {', but '.join(clauses)}.")
    return " ".join(sentences)
