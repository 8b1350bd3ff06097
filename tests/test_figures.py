"""What comes after the table: the ink, the captions and the findings."""

import functools
import itertools
import json
import math
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, SMALL, holes_in
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text
from pytest import approx

import approxkl as akl
from approxkl.plot.charts import Chart, Look, Panel, points
from approxkl.plot.drawing import draw_chart
from approxkl.plot.style import Style
from approxkl.simulation.scores import share
from approxkl.study.bundle import bundled

NORMAL = {"family": "normal"}


def swept(parameter, values, name="g", **sweep):
    sweep = {"parameter": parameter, "values": values} | sweep
    return {"name": name, "q": NORMAL, "p": NORMAL, "sweep": sweep}


def run(*pairs, **keys):
    added = keys.pop("added", None)
    return akl.run_study({"samples": 400, "pairs": list(pairs)} | keys, estimators=added)


def inked(ax):
    """Return each point's x, y, the half-length of its bar, and whether it is solid."""
    found = []
    for marks, _, (bars,) in (container.lines for container in ax.containers):
        is_solid = to_hex(marks.get_markerfacecolor()) != "#ffffff"
        for (x, y), ends in zip(marks.get_xydata(), bars.get_segments(), strict=True):
            found.append((x, y, np.abs(ends[1] - ends[0]).max() / 2, is_solid))
    return sorted(found)


def test_points_bars_and_hollows_are_the_tables():
    study = run(swept("p.std", [0.8, 0.9, 2, 3]), estimators="k3", figures="spread", samples=5000)
    table = study.table
    assert table.reliable.tolist() == [True, True, False, False]
    own = akl.plot_table(table, x="p.std", relative=True, ax=Figure().subplots())
    for ax in (study.figures["spread"].axes[0], own):
        x, y, bar, is_solid = zip(*inked(ax), strict=True)
        assert x == (0.8, 0.9, 2, 3) and is_solid == (True, True, False, False)
        assert y == approx((table["std"] / table.true_kl).tolist())
        assert bar == approx((table.std_se / table.true_kl).tolist())


def test_an_exact_line_is_exact_between_the_points_too():
    study = run(swept("p.mean", [0.1, 3]), estimators="k3", figures="spread")
    shift, drawn = study.figures["spread"].axes[0].lines[0].get_data()
    assert len(shift) > 20
    assert drawn == approx(np.sqrt(np.expm1(shift**2) - shift**2) / (shift**2 / 2), rel=1e-5)


def test_a_rows_dagger_shows_in_every_table(tmp_path):
    config = {"samples": 400, "estimators": ["k1", "k3"], "pairs": swept("p.std", [2])}
    study = akl.run_study(config, out=tmp_path)
    assert study.table.reliable.tolist() == [True, False]
    for file in ("table.md", "table.tex"):
        rows = re.findall(
            r"\b(k[13])( †| \$\\dagger\$)?", (tmp_path / "study" / file).read_text("utf-8")
        )
        assert {(name, bool(dagger)) for name, dagger in rows} == {("k1", False), ("k3", True)}
    lines = stored("language-model").headline[0].splitlines()
    assert [line.split()[0] for line in lines if line.endswith("†")] == ["k3"]


def test_the_lowest_rmse_is_the_lowest_and_a_tie_is_a_tie(tmp_path):
    # For one draw, RMSE² is s² for k1, s⁴/2 + 17s⁶/64 + s⁸/64 for k2, and e^(s²) − 1 − s² for k3.
    config = {"samples": 1, "figures": "best", "pairs": swept("p.mean", [0.1, 2, 3])}
    study = akl.run_study(config, out=tmp_path)
    drawn = pd.read_csv(tmp_path / "study/best.csv")
    assert sorted(zip(drawn.x, drawn.series, strict=True)) == [
        (0.1, "k2"),
        (0.1, "k3"),
        (2, "k1"),
        (3, "k1"),
    ]
    assert study.findings[0].startswith(
        "Of 3 settings, k1 has the lowest RMSE in 2 (KL 2 to 4.5); 1 is a tie, of k2 and k3."
    )


def test_a_shares_error_has_its_count():
    assert share("coverage", 80, 400) == approx({"coverage": 0.2, "coverage_se": 0.02})
    row = akl.simulate(akl.Normal(0, 1), akl.Normal(0.1, 1), samples=50, replicates=8, rng=0).iloc[
        0
    ]
    for name, count in {"negative_fraction": 400, "negative_batches": 8}.items():
        assert 0 < row[f"{name}_se"] == approx(math.sqrt(row[name] * (1 - row[name]) / count))


def test_the_audits_negative_shares_are_counts():
    log_ratio = np.array([[1.0, -0.1, -0.1, 9], *[[-0.2, -0.2, 0.1, 9]] * 3])
    logprob, mask = np.full((4, 4), -10.0), np.tile([1, 1, 1, 0], (4, 1))
    audit = akl.audit(akl.Rollouts(logprob, logprob + log_ratio, mask))
    assert audit.signs == {"k1": approx((1 / 3, 1 / 4)), "k2": (0, 0), "k3": (0, 0)}
    assert re.search(r"k1 .* 33\.3% +25%", str(audit))


def test_an_estimator_that_is_biased_somewhere_is_not_crowned_unbiased():
    estimators = ["k1", "k3", {"name": "capped", "cap": 4}]
    study = run(swept("p.mean", [0.1, 1.5]), estimators=estimators, figures=["bias", "spread"])
    mentions = [finding for finding in study.findings if "capped" in finding]
    assert len(mentions) == 1 and "reads too low" in mentions[0]


def test_a_hole_in_a_finding_would_be_seen(monkeypatch):
    config = tomllib.loads(SMALL) | {"figures": "sign"}
    assert not holes_in(akl.run_study(config))
    monkeypatch.setattr("approxkl.tables.numbers.percent", lambda share: "")  # as it writes NaN
    assert holes_in(akl.run_study(config))


@pytest.mark.parametrize("name", bundled())
def test_generated_findings_are_few_and_have_no_keys(name):
    findings = stored(name)._draft.findings
    assert 0 < len(findings) <= 5
    assert not re.search(r"\b(q|p|sampler)\.[a-z]|[a-z]_[a-z]|NaN", " ".join(findings))


def test_many_estimators_differ_in_colour_and_in_grey():
    def blend(share):
        return lambda a, b: akl.control_variate(a, b, coefficient=share)

    names = ["cap4", "cap8", "loo", *(f"mine {n}" for n in range(9))]
    added = {name: blend(at / 13) for at, name in enumerate(names, 1)}
    pair = {"q": {"family": "bernoulli", "prob": 0.5}, "p": {"family": "bernoulli", "prob": 0.2}}
    pair["sweep"] = {"parameter": "p.prob", "values": [0.1, 0.2]}
    looks = run(pair, figures="spread", added=added)._shown.charts[0].looks.values()
    assert (
        len({one.colour for one in looks}) == len({(one.marker, one.dashes) for one in looks}) == 15
    )


def test_two_sweeps_of_one_symbol_are_told_apart_though_one_has_a_label():
    sweeps = [
        {"parameter": "q.mean", "values": [0, 1], "label": "start"},
        {"parameter": "p.mean", "values": [2, 3]},
    ]
    pair = {"q": {"family": "normal"}, "p": {"family": "normal"}, "sweep": sweeps}
    study = akl.run_study({"samples": 100, "figures": ["spread"], "pairs": [pair]})
    assert "as μ (start) and μ′ vary" in study.figure("spread").caption


def test_a_caption_describes_only_what_is_drawn():
    pairs = swept("p.mean", [0.5, 1], "shift"), swept("p.std", [1.1, 3], "wider")
    study = run(*pairs, figures=["spread", "draws-needed"])
    whole, exact = (study.figures[name] for name in ("spread", "draws-needed"))
    assert "q is N(0, 1), and p is N(μ, 1)" in whole.details and "N(0, σ²)" in whole.details
    assert "± one standard error" in whole.caption and "Only some rows" not in whole.caption
    assert "hollow" in whole.details and "seed 0" in whole.details and "seed" not in whole.caption
    assert "seed" not in exact.details and "Points" not in exact.caption
    part = study.figure("spread", pairs="shift")
    assert "Only some rows" in part.caption and "q is N(0, 1), and p is N(μ, 1)" in part.caption
    assert "hollow" not in part.details and "wider" not in part.caption + part.details


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_caption_is_short_and_says_what_q_and_p_are(name):
    captions = json.loads((ROOT / "results" / name / "manifest.json").read_bytes())["figures"]
    counts = {figure: len(caption.split()) for figure, caption in captions.items()}
    assert {figure: count for figure, count in counts.items() if not 45 <= count <= 80} == {}
    assert not re.search("The (other )?pairs? (is|are) “", " ".join(captions.values()))


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_generated_caption_is_short_and_its_details_lose_nothing(count):
    pairs = [swept("p.std", [1.1, 1.3, 2 + at], f"wider {at}") for at in range(count)]
    study = run(*pairs, figures=["bias", "spread", "sign", "rmse", "best"], replicates=20)
    for draft in study._draft.charts:
        figure = study.figures[draft.name]
        assert len(figure.caption.split()) <= 80 and "“wider 0”" in figure.caption
        assert figure.details.count("q is N(0, 1), and p is N(0, σ²)") == count
        for sentence in draft.point.split(". "):
            assert sentence in f"{figure.caption} {figure.details}"


def test_a_users_own_words_are_never_cut(tmp_path):
    point = "It is long. " * 40 + "Very."
    words = {"point": point, "setting": "Both are Gaussian.", "details": "See 50% of it."}
    config = {"samples": 100, "figures": "spread", "pairs": swept("p.mean", [0.5, 1])}
    study = akl.run_study(config | {"report": {"figures": {"spread": words}}}, out=tmp_path)
    figure = study.figures["spread"]
    assert figure.caption.startswith(point) and "Both are Gaussian. Lines" in figure.caption
    assert "N(μ, 1)" not in figure.caption and "as μ varies. See 50% of it." in figure.details
    manifest = json.loads((tmp_path / "study/manifest.json").read_bytes())
    assert manifest["details"] == {"spread": figure.details}
    assert figure.details in (tmp_path / "README.md").read_text("utf-8")
    comments = " ".join(re.findall("^% (.*)", figure.snippet, re.M))
    assert r"See 50\% of it." in comments and comments.endswith("seed 0.")
    assert "Both are" not in study.figure("spread", where={"p.mean": 1}).caption


def test_autos_figures_show_the_cells_where_it_fails():
    study = stored("auto")
    auto = study.table.query("estimator == 'auto'")
    charts = {chart.name: chart.panels[0].data for chart in study._shown.charts}
    assert sorted(charts["coverage"].measured) == sorted(auto.coverage)
    for name in ("coverage", "width", "rmse-ratio", "silent-misses"):
        marked = charts[name].query("series == 'blind cell'").dropna(subset="measured")
        assert sorted(marked.x) == sorted(auto.true_kl[auto.blind]) != []
    assert "blind cell" in set(charts["warnings"].y)


def test_ticks_stand_at_the_sizes_that_were_sampled():
    study = stored("language-model")
    sizes = study.table.query("batch == 'resampled'").sequences.unique()
    assert list(study.figures["rmse"].axes[0].get_xticks()) == list(sizes)


def test_panels_that_one_scale_would_flatten_get_their_own_and_say_so():
    apart, shared = (stored(name).figures["spread"] for name in ("categorical", "gaussian"))
    assert len({ax.get_ylim() for ax in apart.axes}) == 4 and "differ in scale" in apart.caption
    assert all(ax.get_yticklabels() for ax in apart.axes)
    assert len({ax.get_ylim() for ax in shared.axes}) == 1 and "in scale" not in shared.caption


@pytest.mark.parametrize("name", ["formulas-rare-token", "formulas-mean-shift"])
def test_the_peak_of_a_bounded_formulas_noise_is_in_sight(name):
    [chart] = [chart for chart in stored("clipping")._shown.charts if chart.name == name]
    peak = chart.panels[1].data.query("series != 'no bound'").exact.max()
    assert 1e5 < peak < stored("clipping").figures[name].axes[1].get_ylim()[1]


def test_published_values_are_drawn_as_gaps_to_the_exact_ones():
    [chart] = [chart for chart in stored("schulman")._shown.charts if chart.name == "published"]
    bias, std = (panel.data.dropna(subset="exact").set_index("x").exact for panel in chart.panels)
    assert bias["k2, shift 0.1"] == approx(100 * (0.002 - 0.1**2 / 4))
    assert std["k3, shift 1"] == approx(100 * (1.7 / (2 * math.sqrt(math.e - 2)) - 1))


def test_the_frontiers_gap_is_to_the_optimum_of_the_same_kl():
    study = stored("grpo")
    rows = study.table.query("beta > 0 and penalty == 'k1-reward'")
    # Policies that are the closed-form optima themselves must have no gap.
    optimal = study._results.only(study.table.index.isin(rows.index))
    optimal = optimal.with_columns(kl=rows.optimal_kl, reward=rows.optimal_reward)
    [chart] = study._draft.views["frontier"](optimal).charts
    assert chart.panels[1].data.measured.tolist() == approx([0] * len(rows), abs=2e-4)


def test_no_line_joins_the_values_of_a_seed():
    pair = {"q": {"family": "zipf", "size": 9}, "p": {"family": "perturbed", "scale": 1}}
    study = run(pair | {"sweep": {"parameter": "p.seed", "values": [1, 2, 3]}}, figures="spread")
    assert {line.get_linestyle() for line in study.figures["spread"].axes[0].lines} == {"None"}


def curves_in(ax):
    return [line.get_xydata() for line in ax.lines if line.get_linestyle() != "None"]


def test_plot_table_joins_only_rows_that_belong_together():
    table = stored("gaussian").table
    ax = akl.plot_table(table, relative=True, ax=Figure().subplots())
    expected = [rows.true_kl.tolist() for _, rows in table.groupby(["pair", "estimator"])]
    assert sorted(sorted(xy[:, 0]) for xy in curves_in(ax)) == sorted(map(sorted, expected))
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    table = stored("convergence").table.query("estimator == 'k1'")
    for x, count in (("true_kl", 2 * 7), ("samples", 2 * 9)):
        assert len(curves_in(akl.plot_table(table, "rmse", x=x, ax=Figure().subplots()))) == count
    assert akl.plot_table(table, "coverage", ax=Figure().subplots()).get_yscale() == "linear"


def test_plot_table_tells_stacked_sweeps_apart():
    q, options = akl.Normal(0, 1), {"samples": 10, "estimators": "k1", "rng": 0}
    ps = [akl.Normal(m, 1) for m in (0.1, 0.5, 1)] + [akl.Normal(0, s) for s in (1.1, 1.5, 3)]
    table = pd.concat(akl.simulate(q, p, **options) for p in ps)
    assert [len(xy) for xy in curves_in(akl.plot_table(table, ax=Figure().subplots()))] == [3, 3]
    shuffled = table.iloc[[1, 0, 2]]
    [xy] = curves_in(akl.plot_table(shuffled, ax=Figure().subplots()))
    assert xy[:, 0].tolist() == sorted(shuffled.true_kl)


@functools.cache
def stored(name):
    return akl.read_study(ROOT / "results" / name)


def legible_texts(figure):
    """Return a figure's texts, having checked that none is cut off or lies on another."""
    figure.draw_without_rendering()
    texts = [one for one in figure.findobj(Text) if one.get_visible() and one.get_text()]
    boxes, page = {text: text.get_window_extent() for text in texts}, figure.bbox.padded(-1)
    for text, box in boxes.items():
        assert page.contains(*box.min) and page.contains(*box.max), text
    # A box is larger than its ink, and far larger if the text slants.
    inks = {text: box.padded(-1) for text, box in boxes.items() if text.get_rotation() % 90 == 0}
    for one, other in itertools.combinations(inks, 2):
        assert not inks[one].overlaps(inks[other]), (one, other)
    return texts


@pytest.mark.parametrize("name", bundled())
def test_bundled_figures_keep_the_rules(name):
    study = stored(name)
    for chart in study._shown.charts:
        figure, count = study.figures[chart.name], len(chart.panels)
        assert figure.snippet == (ROOT / "results" / name / f"{chart.name}.tex").read_text("utf-8")
        assert count <= 6 and chart.point and figure.caption.startswith(chart.point)
        titles = [ax.get_title()[:3] for ax in figure.axes[:count]]
        assert count == 1 or titles == [f"({letter})" for letter in "abcdef"[:count]]
        assert ("figure*" in figure.snippet) == (figure.get_figwidth() > 4)
        looks = [chart.looks[series] for series in chart.series if series]
        assert (
            len({one.colour for one in looks})
            == len({(o.marker, o.dashes) for o in looks})
            == len(looks)
        )
        for (one, ax), (other, bx) in itertools.combinations(
            zip(chart.panels, figure.axes, strict=False), 2
        ):
            if one.ylabel == other.ylabel and not (one.has_cells or one.has_own_scale):
                assert (
                    ax.get_xlim() == bx.get_xlim()
                    if one.is_sideways
                    else ax.get_ylim() == bx.get_ylim()
                )
        for text in legible_texts(figure):
            assert text.get_fontsize() >= 8
            assert not re.search(r"\b(q|p|sampler)\.[a-z]|…", text.get_text())


@pytest.mark.parametrize(
    ("name", "figure", "width", "font_size"),
    [
        ("categorical", "spread", 3.3, 8),  # a long label of x
        ("sequences", "sequence-gradient", 3.3, 8),  # long titles, and two labels of y
        ("gradients", "choices-2-vocabulary", 6.25, 12),  # a long heading
        ("schulman", "published", 6.25, 12),  # long names down the side
        ("convergence", "best", 2.6, 10),
    ],
)
def test_text_fits_a_narrow_figure_and_a_large_font(name, figure, width, font_size):
    drawn = stored(name).figure(figure, width=width, font_size=font_size)
    assert {text.get_fontsize() for text in legible_texts(drawn)} == {font_size}
    assert drawn.get_figwidth() == width


def drawn_alone(data, **options):
    chart = Chart("a", "", [Panel("", data, "x", "y", **options)], looks={"": Look("#000000")})
    return draw_chart(chart, Style(), "", "")


@pytest.mark.parametrize(
    ("ends", "is_share"),
    [((0.1, 0.9), True), ((-3e4, 2e4), False), ((0.2, 9), False), ((1e-250, 1e250), False)],
)
def test_a_tick_says_its_value(ends, is_share):
    [ax] = drawn_alone(points("", [1, 2], exact=ends), is_share=is_share).axes
    plain = str.maketrans("−⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "--0123456789", ",")
    texts = [re.sub("^10(?=[⁻⁰¹²³⁴⁵⁶⁷⁸⁹])", "1e", tick.get_text()) for tick in ax.get_yticklabels()]
    said = [float(text.translate(plain).replace("%", "e-2")) for text in texts]
    assert len(said) > 2 and said == approx(ax.get_yticks(), rel=1e-9, abs=0)
    assert all(text.endswith("%") == is_share for text in texts)


def test_a_point_beyond_the_limits_gets_an_arrow():
    figure = drawn_alone(points("", [1, 2, 3], measured=[-5, 0.5, 5]), ylim=(0, 1))
    marks = {line.get_marker(): list(line.get_xdata()) for line in figure.axes[0].lines}
    assert (marks["$↓$"], marks["o"], marks["$↑$"]) == ([1], [2], [3])
    assert [text.get_text() for text in figure.legends[0].texts] == ["off the scale"]


def test_an_interval_with_no_end_runs_off_its_panel():
    data = points("", [1, 2], measured=[1.0, 2.0], low=[0.5, 1.0], high=[3.0, math.inf])
    [ax] = drawn_alone(data).axes
    bars = [ends[:, 1].tolist() for ends in ax.collections[0].get_segments()]
    assert bars == [[0.5, 3], approx([1, ax.get_ylim()[1]])] and ax.get_ylim()[1] > 3


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("name", "y"), [("families", "std"), ("sign", "std"), ("grpo", "kl")])
def test_plot_table_leaves_room_for_the_axes(name, y):
    ax = akl.plot_table(stored(name).table, y, x="beta" if name == "grpo" else "true_kl")
    ax.figure.draw_without_rendering()
    assert ax.get_position().width > 0.5 and ax.figure.bbox.contains(
        *ax.get_legend().get_window_extent().min
    )
    pyplot.close(ax.figure)


def test_a_kl_that_nothing_can_be_divided_by_is_named():
    q = {"family": "bernoulli", "prob": 0.01}
    study = run(
        {"name": "ban", "q": q, "p": q, "sweep": {"parameter": "p.prob", "values": [0, 0.01, 0.1]}}
    )
    assert study.findings[0].startswith(
        "The KL is infinite on “ban” with p's chance of one token at 0:"
    )
    assert study.findings[1].startswith("The KL is 0 on")
    assert "Nothing is drawn where the KL is 0, infinite" in study.figures["spread"].caption
    assert next(iter(study.numbers)) == "rmse-over-kl/ban-0.1/k1"
