"""What is public stays, what was stored opens, and imports point one way."""

import ast
import graphlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import RESULT_TYPES, ROOT

import approxkl as akl
from approxkl.catalog.built_in import BUILT_IN
from approxkl.catalog.frameworks import RECIPES
from approxkl.cli.arguments import parser
from approxkl.studies import family, loading, pairs, prose, sweeps
from approxkl.studies.kinds.arithmetic import Formula
from approxkl.studies.views import VIEWS


def parameters(name, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        kind = "keyword" if one.kind == one.KEYWORD_ONLY else f"argument {place}"
        has_default = one.default is not one.empty and "factory" not in repr(one.default)
        yield f"{name} {kind} {one.name}" + (f"={one.default!r}" if has_default else "")


def attributes(name, value):
    for attribute in dir(value):
        if not attribute.startswith("_"):
            yield f"{name}.{attribute}"
            if inspect.ismethod(method := getattr(value, attribute)):
                yield from parameters(f"{name}.{attribute}", method)


def public_lines():
    for name in akl.__all__:
        yield from (
            [f"type {name}"] if name in RESULT_TYPES else parameters(name, getattr(akl, name))
        )
    q, rollouts = akl.Categorical([0.5, 0.5]), akl.example_rollouts()
    swapped = akl.Rollouts(rollouts.ref_logprob, rollouts.logprob, rollouts.mask)  # for a finding
    audit, checked = akl.audit(swapped), akl.check_estimator(akl.k3)
    study = akl.run_study(ROOT / "tests/stored/first.toml")
    others = (
        akl.Normal(0, 1),
        akl.MultivariateNormal([0], [[1]]),
        akl.MarkovPolicy([[1]], max_length=1),
    )
    results = akl.exact_moments(q, q, "k1"), audit, audit.recommended, audit.findings[0], study
    objects = rollouts, checked, checked.checks[0], akl.recipe("verl"), akl.Meter()
    for value in (q, *others, *results, *objects):
        yield from attributes(type(value).__name__, value)
    for command, flags in parser()._subparsers._group_actions[0].choices.items():
        for flag in flags._actions:
            yield f"command {command} {' '.join(flag.option_strings) or flag.dest}"
    tables = {"pair": pairs.PairKeys, "sweep": sweeps.Sweep, "formula": Formula}
    for keys in (prose.Report, prose.Quantity, prose.Headline, prose.FigureKeys, prose.Advice):
        tables[keys.__name__.lower()] = keys
    for table, keys in (loading.KINDS | family.FAMILIES | tables).items():
        for key, field in keys.model_fields.items():
            is_plain = not field.is_required() and not field.default_factory and key != "recipes"
            yield f"config {table} {key}" + (f"={field.default!r}" if is_plain else "")
    yield from (f"figure {name}" for name in VIEWS)
    for name, one in BUILT_IN.items():
        yield from (f"estimator {name} {key}".strip() for key in ("", *one.parameters))
    yield from (f"recipe {name}" for name in RECIPES)
    yield from (f"column simulate {name}" for name in akl.simulate(q, q, samples=2, rng=0))
    for path in sorted(ROOT.glob("results/*/table.csv")):
        yield from (f"column {path.parent.name} {name}" for name in pd.read_csv(path, nrows=0))
    for path in sorted(ROOT.glob("results/[!.]*/[!.]*")):  # hidden files are a run's scratch
        yield f"file {path.parent.name}/{path.name}"
        if path.suffix == ".tex":
            yield from (
                f"label {x}" for x in re.findall(r"\\label{(.*?)}", path.read_text("utf-8"))
            )
    report = audit.to_dict()
    for name, fields in {
        "": report,
        "estimate ": report["estimates"]["k1"],
        "finding ": report["findings"][0],
    }.items():
        yield from (f"json {name}{field}" for field in fields)


def test_what_is_public_is_recorded_and_stays():
    recorded, now = (
        set((ROOT / "tests/public.txt").read_text("utf-8").splitlines()),
        set(public_lines()),
    )
    # An argument that was required may gain a default.
    kept = now | {line.partition("=")[0] for line in now}
    assert not recorded - kept, "these were released, so they must keep working"
    assert not now - recorded, "add these to tests/public.txt, if they are to be kept for good"


def test_a_stored_config_and_result_folder_open_whole(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/results", tmp_path / "results")
    manifest, table = (
        json.loads((out / "first/manifest.json").read_bytes()),
        pd.read_csv(out / "first/table.csv"),
    )
    akl.run_study(manifest["config"], out=out)
    assert (out / "README.md").read_text("utf-8").count("## Stored in version 1") == 2
    again = akl.run_study(ROOT / "tests/stored/first.toml", out=out).table
    for column in ("true_kl", "exact_bias", "exact_std"):
        assert again[column].tolist() == pytest.approx(table[column].tolist())


def test_a_stored_grid_opens_and_so_does_its_manifest(tmp_path):
    table = akl.run_study(ROOT / "tests/stored/grid.toml", out=tmp_path).table
    assert table["true_kl"].unique().tolist() == pytest.approx([0.5, 2])
    config = json.loads((tmp_path / "grid/manifest.json").read_bytes())["config"]
    pd.testing.assert_frame_equal(akl.run_study(config).table, table)


def test_importing_and_help_load_nothing_heavy():
    code = """if True:
        import sys, approxkl, approxkl.cli
        approxkl.k3([0.0], [1.0]), approxkl.Normal(0, 1)
        approxkl.cli.dispatch.parser().format_help()
        heavy = {"pandas", "matplotlib", "scipy", "pydantic", "torch", "jax"}
        print(sorted(heavy & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_imports_point_one_way():
    floors = {
        "_core": -1,
        "catalog": 0.5,
        "distributions": 1,
        "execution": 2,
        "inference": 3,
        "simulation": 4,
        "rollouts": 5,
        "auditing": 6,
        "training": 6,
        "report": 7,
        "figures": 8,
        "studies": 9,
        "cli": 10,
    }
    package, graph = Path(akl.__file__).parent, {}
    for path in package.rglob("[!_]*.py"):
        name = ".".join(path.relative_to(package).with_suffix("").parts)
        graph[name] = {
            f"{node.module}.{alias.name}".removeprefix("approxkl.")
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("approxkl")
            for alias in node.names
        }
    for name, imported in graph.items():
        room = name.split(".")[0]
        rooms = {other.split(".")[0] for other in imported} & floors.keys() - {room}
        assert all(floors[other] < floors.get(room, 0) for other in rooms), name
    for name, imported in graph.items():  # figures read tables, and nothing else
        if name.startswith("figures."):
            assert {other.split(".")[0] for other in imported} <= {"_core", "figures", "report"}, (
                name
            )
    modules = {
        name: {o if o in graph else o.rpartition(".")[0] for o in others}
        for name, others in graph.items()
    }
    graphlib.TopologicalSorter(modules).prepare()  # raises on a cycle
