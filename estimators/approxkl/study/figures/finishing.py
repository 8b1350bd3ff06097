"""What every chart gets last: a size that a page can hold, its looks, and its distributions."""

from dataclasses import replace

from approxkl.plot.charts import MOST_PANELS, Chart, Panel
from approxkl.study.figures.palette import looks_for
from approxkl.study.figures.parameters import thinned
from approxkl.study.figures.results import SUBSET, Results
from approxkl.study.grids import spread_over

_MOST_NAMES = 30  # down the side of a figure
_MOST_DESCRIBED = 14  # pairs in one caption


def finished(chart: Chart, results: Results) -> Chart:
    """`results` are the whole study's, so that an estimator keeps its look in a part of it."""
    variants = {}
    if "label" in results.table:
        by_label = results.table.groupby("label", sort=False)["estimator"].unique()
        variants = {label: list(titles) for label, titles in by_label.items()}
    chart = _cut_to_size(thinned(chart, variants.values()))
    by_pair = {grid.pair: grid.description for grid in results.grids if grid.description}
    pairs = list(dict.fromkeys(p for panel in chart.panels for p in panel.pairs if p in by_pair))
    sentences = [f"In “{pair}”, {by_pair[pair]}." for pair in pairs]
    # A caption and its figure must share a page.
    is_tall = (
        sum(len(panel.names) for panel in chart.panels) > _MOST_NAMES / 2 and chart.columns == 1
    )
    if len(pairs) > (MOST_PANELS if is_tall else _MOST_DESCRIBED):
        sentences = ["The study's config defines the pairs."]
    is_of_estimators = any(name in titles for titles in variants.values() for name in chart.series)
    kin = [title for titles in variants.values() for title in titles] * is_of_estimators
    crowd = [*kin, *chart.series] if len(kin) <= MOST_PANELS + 1 else chart.series
    return replace(
        chart,
        looks=looks_for(crowd, variants, results.added),
        distributions=chart.distributions or " ".join(sentences),
    )


def _cut_to_size(chart: Chart) -> Chart:
    panels = spread_over(chart.panels, MOST_PANELS)
    most = _MOST_NAMES // (len(panels) if chart.columns == 1 else -(-len(panels) // 3))
    is_cut = len(panels) < len(chart.panels) or any(len(panel.names) > most for panel in panels)
    if not is_cut:
        return chart
    # A point that was made of everything may speak of what is now gone.
    panels = [_with_fewer_names(panel, most) for panel in panels]
    return replace(chart, panels=panels, point="", notes=[*chart.notes, SUBSET])


def _with_fewer_names(panel: Panel, most: int) -> Panel:
    if len(panel.names) <= most:
        return panel
    names = panel.data["y" if panel.has_cells else "x"].astype(str)
    return replace(panel, data=panel.data[names.isin(spread_over(panel.names, most))])
