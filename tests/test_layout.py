"""Imports point one way, and cost nothing until they are needed."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import approxkl as akl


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
        "_core": -3,
        "_arrays": -2,
        "_kernels": -1,
        "catalog": 1,
        "distributions": 2,
        "inference": 3,
        "simulation": 4,
        "io": 5,
        "auditing": 6,
        "training": 6,
        "tables": 7,
        "plot": 8,
        "study": 9,
        "cli": 10,
    }
    package, graph = Path(akl.__file__).parent, {}
    for path in [*package.glob("[!_]*.py"), *package.glob("*/**/*.py")]:
        name = ".".join(path.relative_to(package).with_suffix("").parts)
        name = name.removesuffix(".__init__")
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
        if name.startswith("study.figures."):  # they read tables, and compute nothing
            assert rooms <= {"_core", "plot", "tables"}, name
        if name.startswith(("plot.", "tables.")):  # they know no estimator and no study
            assert rooms <= {"_core", "_arrays", "tables"}, name
    modules = {
        name: {o if o in graph else o.rpartition(".")[0] for o in others}
        for name, others in graph.items()
    }
    graphlib.TopologicalSorter(modules).prepare()  # raises on a cycle


def test_no_module_has_the_name_of_an_exported_function():
    package = Path(akl.__file__).parent
    assert not {path.stem for path in package.rglob("*")} & set(akl.__all__)
