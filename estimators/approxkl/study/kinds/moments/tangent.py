"""`tangent`: k1, k2 and k3 against r, and why k3 is never negative."""

from typing import Any

import numpy as np
import pandas as pd

from approxkl.plot.charts import Chart, Panel, points
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation

_RATIO = "ratio, r = p(x)/q(x)"
_GAPS_AT = (0.15, 0.3, 0.45, 1.8, 2.1, 2.4, 2.7, 3.0)


def show(results: Results) -> Presentation:
    r = np.geomspace(0.1, 3, 60)
    log, limits = np.log(r), (0.0, 3.1)
    curves = {"k1": -log, "k2": log**2 / 2, "k3": (r - 1) - log}
    estimators = pd.concat([points(name, r, exact=values) for name, values in curves.items()])
    ends = [(x, y) for x in _GAPS_AT for y in (np.log(x), x - 1, np.nan)]
    gaps = pd.DataFrame(ends, columns=["x", "y"])
    tangent = pd.concat(
        [
            points("k3", gaps["x"], exact=gaps["y"]),
            points("log r", r, exact=log),
            points("its tangent at 1, r − 1", r, exact=r - 1),
        ]
    )
    both: Any = {"xscale": "linear", "xlim": limits, "levels": {"": 0}}
    panels = [
        Panel("what one draw counts for", estimators, _RATIO, "value, nats", **both),
        Panel(
            "k3 is the gap between log r and its tangent", tangent, _RATIO, "value, nats", **both
        ),
    ]
    point = (
        "k3 is the gap between log r and its tangent, so it is never negative, and it is flat at "
        "r = 1, where k1 is steep."
    )
    what = "k1 = −log r, k2 = ½(log r)² and k3 = (r − 1) − log r, for a draw x from q."
    return Presentation([Chart("tangent", what, panels, point=point)])
