"""A chart as a figure: lettered panels on shared scales, at the size at which it will print."""

import io
from dataclasses import dataclass
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.text import Text

from approxkl.plot import cells, marks
from approxkl.plot.charts import Chart, Panel
from approxkl.plot.glyphs import lend_fonts
from approxkl.plot.scales import set_ticks, settled
from approxkl.plot.style import COLUMN_WIDTH, PAGE_WIDTH, Style, inches, line_height

_LEAST_PANEL = 12  # its width, in line heights
_NAMES_SHARE = 0.45  # of the figure's width, at most


class PaperFigure(Figure):
    """A figure that knows its `caption` and its LaTeX `snippet`."""

    caption = snippet = ""
    _settings: Any = None

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with rc_context(self._settings):  # fonts are looked up and embedded only now
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """Show in a notebook, which a plain Figure does only once pyplot is loaded."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=120)
        return buffer.getvalue()


@dataclass(frozen=True)
class _Layout:
    """Sizes in inches. Those of a panel are estimates, by which text is wrapped."""

    width: float
    columns: int
    rows: int
    names: float  # the room for names down the left side
    panel: tuple[float, float]

    @classmethod
    def of(cls, chart: Chart, style: Style) -> "_Layout":
        count, line = len(chart.panels), line_height()
        names = [name for panel in chart.panels for name in panel.names]
        longest = max((inches(style.letter(name)) for name in names), default=0)
        table = max(cells.least_width(panel, style) for panel in chart.panels)
        is_narrow = count == 1 and longest < 1.5 and longest + table < COLUMN_WIDTH - 0.3
        width = style.width or (COLUMN_WIDTH if is_narrow else PAGE_WIDTH)
        bar = 0.7 * bool(chart.panels[0].shade[0])
        room = min(longest, _NAMES_SHARE * width)
        if table + room + bar > width:
            if style.width:
                raise ValueError(
                    f"{chart.name} is a table that needs a width of {table + room + bar + 0.1:.1f} "
                    "inches: widen it, or choose fewer pairs or estimators"
                )
            width = table + room + bar
        most = max(1, int((width - room - bar) / max(table, _LEAST_PANEL * line - 0.05 * count)))
        columns = min(count, most, chart.columns or (2 if count == 4 else 3))
        across = (width - room - bar - (0.15 if names else 0.55)) / columns - 0.15
        rows = -(-count // columns)
        down = min(max(0.62 * across, 8.5 * line), (9.5 if rows > 1 else 12) * line)
        if names:
            lines = max(1 + style.letter(name, room).count("\n") for name in names)
            down = max(_rows_of_text(p, lines) * line if p.names else down for p in chart.panels)
        return cls(width, columns, rows, room, (across, down))


def _rows_of_text(panel: Panel, lines: int) -> float:
    abreast = panel.data["x"].value_counts().max() if panel.is_sideways else 1
    each = max(lines + 0.15, abreast * (1.15 if panel.kind == "bars" else 0.6))
    return max(len(panel.names) * float(each), 4)


def figure_of(chart: Chart, style: Style) -> PaperFigure:
    panels, settings = settled(chart.panels), style.settings()
    with style.context():
        layout, line = _Layout.of(chart, style), line_height()
        figure = PaperFigure(figsize=(layout.width, 4), layout="constrained")
        figure._settings = settings if style.honours_rc else {"pdf.fonttype": 42}
        engine: Any = figure.get_layout_engine()
        engine.set(w_pad=0.03, h_pad=0.03, wspace=0.05, hspace=0.09)
        legend: dict[str, Any] = {}
        for index, panel in enumerate(panels):
            ax = figure.add_subplot(layout.rows, layout.columns, index + 1)
            if panel.kind == "heat":
                shades = cells.draw_heat(panel, ax, style, layout.panel)
                legend |= cells.outline_key(panel)
            elif panel.kind == "map":
                legend = cells.draw_map(panel, ax, chart.looks, style, layout.panel) | legend
            else:
                legend = marks.draw(panel, ax, chart.looks, style) | legend
            label_axes(panel, ax, style, layout.panel, layout.names)
            letter = f"({ascii_lowercase[index]}) " * (len(panels) > 1)
            title = style.letter(letter + panel.title, layout.panel[0] + 0.1, 3)
            ax.set_title(title, x=0, ha="left", multialignment="left")
        _drop_repeats(panels, figure.axes, layout.columns)
        around = sum(
            max(map(_lines_around, figure.axes[start : start + layout.columns]))
            for start in range(0, len(panels), layout.columns)
        )
        if panels[0].kind == "heat" and panels[0].shade[0]:
            _colour_bar(figure, shades, panels[0], style, layout.panel[1])
        named = {name for panel in panels for name in panel.names}
        order = [name for name in dict.fromkeys([*chart.series, *legend]) if name in legend]
        entries = {name: legend[name] for name in order if name and name not in named}
        around += _legend(figure, entries, style, layout.width)
        if heading := style.letter(chart.heading, layout.width - 0.1):
            figure.suptitle(heading, fontsize=rcParams["axes.titlesize"], style="italic")
            around += 1.6 + heading.count("\n")
        figure.set_figheight(layout.rows * layout.panel[1] + around * line)
        lend_fonts(figure)
    return figure


def label_axes(
    panel: Panel, ax: Axes, style: Style, size: tuple[float, float], names: float = 1.8
) -> None:
    if panel.names:
        ax.set_yticks(range(len(panel.names)), [style.letter(n, names + 0.01) for n in panel.names])
        ax.tick_params(axis="y", length=0)
    if panel.is_sideways:
        set_ticks(ax.xaxis, size[0], style, is_share=panel.is_share)
        ax.set_xlabel(style.letter(panel.ylabel, size[0] + 0.2))
        return
    if not panel.has_cells:
        set_ticks(ax.xaxis, size[0], style)
        set_ticks(ax.yaxis, size[1], style, is_share=panel.is_share)
    ax.set_xlabel(style.letter(panel.xlabel, size[0] + 0.15))
    ax.set_ylabel(style.letter(panel.ylabel, size[1] + 0.15))


def _drop_repeats(panels: list[Panel], axes: list[Axes], columns: int) -> None:
    """Label an axis once where neighbours share it."""
    for index, (panel, ax) in enumerate(zip(panels, axes, strict=True)):
        left = panels[index - 1] if index % columns else None
        if left and panel.names and left.names == panel.names:
            ax.tick_params(labelleft=False)
        elif left and not panel.names and not left.names and left.ylabel == panel.ylabel:
            ax.set_ylabel("")
            ax.tick_params(labelleft=panel.has_cells)
        below = axes[index + columns :: columns]
        if below and len({one.ylabel if one.is_sideways else one.xlabel for one in panels}) == 1:
            ax.set_xlabel("")


def _lines_around(ax: Axes) -> float:
    """Return the height of a panel's title, ticks and label, in lines."""
    ticks = ax.get_xticklabels()
    slope = max((inches(t.get_text()) / 2 for t in ticks if t.get_rotation()), default=0)
    texts = ax.get_title(), ax.get_xlabel(), max((t.get_text() for t in ticks), key=len, default="")
    return sum(text.count("\n") + 1.25 for text in texts if text) + slope / line_height() + 0.7


def _legend(figure: Figure, entries: dict[str, Any], style: Style, width: float) -> float:
    """Put the legend below, in as few lines as fit, and return their height."""
    if not entries:
        return 0
    handle = 3.4 * line_height()
    texts = [style.letter(name, width - handle) for name in entries]
    for lines in range(1, len(texts) + 1):
        columns = -(-len(texts) // lines)
        size, longer = divmod(len(texts), columns)  # as matplotlib shares them out
        starts = [at * size + min(at, longer) for at in range(columns + 1)]
        widest = (max(map(inches, texts[a:b])) for a, b in pairwise(starts))
        if sum(widest) + columns * handle < width + 0.1:
            break
    figure.legend(entries.values(), texts, loc="outside lower center", ncols=columns)
    return 1.05 * lines + 1 + sum(text.count("\n") for text in texts)


def _colour_bar(
    figure: Figure, shades: ScalarMappable, panel: Panel, style: Style, height: float
) -> None:
    label = style.letter(panel.shade[0], max(height, 1.5))
    bar = figure.colorbar(shades, ax=figure.axes, label=label, extend="max", aspect=30, pad=0.02)
    set_ticks(bar.ax.yaxis, height, style)


def smallest_font(figure: Figure) -> float:
    texts = (one for one in figure.findobj(Text) if one.get_visible() and one.get_text())
    return min(float(text.get_fontsize()) for text in texts)


def render(figure: Figure, style: Style) -> dict[str, bytes]:
    """Return the figure as PNG and PDF, with no date, so that its bytes repeat."""
    files = {}
    undated: dict[str, Any] = {"png": {"Software": None}, "pdf": {"CreationDate": None}}
    with style.context():
        for suffix, metadata in undated.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, metadata=metadata)
            figure.set_layout_engine("none")  # laying out once halves the time
            files[suffix] = buffer.getvalue()
    return files
