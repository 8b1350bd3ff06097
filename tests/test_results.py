"""Results folders: stable bytes, and text that stays text."""

import json
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, SMALL, snapshot
from matplotlib.figure import Figure

import approxkl as akl
from approxkl._core.rounding import percent, short, with_error
from approxkl._core.storage import checksum
from approxkl.study.config import load
from approxkl.tables import escaping

CONFIG = tomllib.loads(SMALL)
AWKWARD = r"=1+1 $x_$ 50% & #1 {a} \input ~^ <b>|[c](d) *é* λ"


def test_a_second_run_changes_no_byte(out):
    before = snapshot(out)
    akl.run_study(CONFIG, out=out, workers=1)
    assert snapshot(out) == before
    figure = {f"spread.{suffix}" for suffix in ("png", "pdf", "csv", "tex")}
    assert {"table.csv", "table.md", "table.tex", "manifest.json"} | figure <= snapshot(
        out / "study"
    ).keys()


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    out, pair = tmp_path_factory.mktemp("awkward"), CONFIG["pairs"][0] | {"name": AWKWARD}
    config = CONFIG | {"title": AWKWARD + " 中", "pairs": [pair]}
    return out, akl.run_study(config, out=out, estimators={"_$a^": lambda q, p: q - p})


def test_names_stay_text_in_spreadsheets_markdown_and_plots(awkward):
    out, result = awkward
    assert set(pd.read_csv(out / "study/table.csv")["pair"]) == {f"'{AWKWARD}"}
    assert set(result.table["pair"]) == {AWKWARD}
    assert r"\$x\_\$ 50% \& \#1 {a} \\input \~^ \<b\>\|\[c\](d) \*é\*" in (
        out / "README.md"
    ).read_text("utf-8")
    assert any("a^" in text.get_text() for text in result.figures["spread"].legends[0].texts)
    assert escaping.latex(r"a_b 5% \x é <") == r"a\_b 5\% \textbackslash{}x \'{e} $<$"


def test_snippets_compile(awkward, pdflatex):
    out, _ = awkward
    pdflatex(out, "".join(rf"\input{{study/{path.name}}}" for path in out.glob("study/*.tex")))


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.838638, 0.0597, "0.839 ± 0.060"),
        (1.0, 0.0996, "1.00 ± 0.10"),
        (48517.3, 1234, "48500 ± 1200"),
        (-1e-9, 0.02, "0.000 ± 0.020"),
        (1.234e-7, 5.6e-9, "(1.234 ± 0.056)e-7"),
        (2.5, float("inf"), "2.5 ± ∞"),
        (float("nan"), 1, ""),
    ],
)
def test_a_value_is_rounded_by_its_error(value, error, text):
    assert with_error(value, error) == text


def test_plain_numbers():
    assert [short(x) for x in (999.7, 0.00012345, -0.0, 1e7)] == ["1,000", "1.23e-4", "0", "1e7"]
    assert [percent(x) for x in (0.99999, 1, 0.0123)] == ["over 99.9%", "100%", "1.2%"]


def test_plots_draw_on_the_axes_given_in_steady_colours():
    table, (first, second) = (
        akl.run_study(CONFIG).table.query("pair == 'shift'"),
        Figure().subplots(2),
    )
    assert akl.plot_table(table, "std", relative=True, ax=first) is first
    assert (
        akl.plot_values(akl.Normal(0, 1), akl.Normal(1, 1), samples=100, rng=0, ax=second) is second
    )
    assert first.lines[0].get_ydata() == pytest.approx([20, 2])
    assert first.lines[0].get_color() == second.lines[0].get_color()


def test_the_committed_results_open_whole_and_match_their_configs():
    for config in Path(ROOT, "experiments").iterdir():
        files = snapshot(ROOT / "results" / config.stem)
        manifest = json.loads(files["manifest.json"])
        assert len(manifest["files"]) > 4
        assert manifest["files"] == {name: checksum(files[name]) for name in manifest["files"]}
        assert manifest["config"] == load(config).resolved()
    assert sum(map(len, snapshot(ROOT / "results").values())) < 15e6
