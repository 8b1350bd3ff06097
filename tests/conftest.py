import gc
import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from scipy import optimize, stats

import approxkl as akl
from approxkl.cli import main
from approxkl.plot.captions import caption_of, details_of

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A full collection walks all that torch, jax and pandas have made, so make collections rare.
gc.set_threshold(50_000, 20, 100)

# These go first, so that no worker is left with one while the others have finished.
SLOWEST = ("long_runs", "watch", "findings", "docs", "papers", "configs", "defaults", "training")

ROOT = Path(__file__).parent.parent
# Users receive these and never make one, so their constructors are not public.
RESULT_TYPES = {"Audit", "Check", "Comparison", "Conformance", "Estimate", "Finding", "Moments"}
RESULT_TYPES |= {"StudyResult"}


def pytest_configure(config):
    """Workers already fill the cores, so their libraries' threads would only wait on each other."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST)


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


class Library:
    """One way to make arrays and take gradients, so that a test runs on each library."""

    def __init__(self, name):
        self.name = name
        if name != "numpy":
            self.module = pytest.importorskip(name)
        if name == "jax":
            self.module.config.update("jax_enable_x64", True)

    def array(self, values, dtype=None):
        values = np.array(values, dtype)
        if self.name == "torch":
            return self.module.tensor(
                values, device="cuda" if self.module.cuda.is_available() else "cpu"
            )
        return self.module.numpy.asarray(values) if self.name == "jax" else values

    def numpy(self, array):
        return np.asarray(array.detach().cpu() if self.name == "torch" else array)

    def gradient(self, function, at):
        if self.name == "jax":
            return self.numpy(self.module.grad(lambda x: function(x).sum())(at))
        at = at.clone().requires_grad_()
        return self.numpy(self.module.autograd.grad(function(at).sum(), at)[0])

    def compile(self, function):
        if self.name == "jax":
            return self.module.jit(function)
        self.module.compiler.reset()
        return self.module.compile(function, fullgraph=True)


@pytest.fixture(params=["numpy", "torch", "jax"])
def library(request):
    return Library(request.param)


@pytest.fixture(params=["torch", "jax"])
def autograd(request):
    return Library(request.param)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spare collections, such as each trainer's own, from walking what has been imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Keep whatever a test writes out of the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run the command, and return its status, output and errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def pdflatex():
    """Compile a body twice in a folder, and return the log."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")

    def run(folder, body, options="twocolumn", preamble=""):
        start = rf"\documentclass[{options}]{{article}}\usepackage{{booktabs,graphicx}}{preamble}"
        Path(folder, "a.tex").write_text(
            rf"{start}\begin{{document}}.{body}\end{{document}}", "utf-8"
        )
        for _ in range(2):
            command = ["pdflatex", "-halt-on-error", "a.tex"]
            done = subprocess.run(
                command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL
            )
            assert done.returncode == 0, done.stdout[-1500:].decode("latin-1")
        return Path(folder, "a.log").read_text("latin-1")

    return run


SMALL = """
title = "Small"
samples = 500
replicates = 20
figures = ["spread"]

[[pairs]]
name = "shift"
q = { family = "normal", mean = 0, std = 1 }
p = { family = "normal", mean = 1, std = 1 }
sweep = { parameter = "p.mean", values = [0.1, 1.0] }

[[pairs]]
name = "two actions"
q = { family = "categorical", probs = [0.7, 0.3] }
p = { family = "categorical", probs = [0.71, 0.29] }
"""


@pytest.fixture(scope="session")
def small_results(tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    akl.run_study(tomllib.loads(SMALL), out=out)
    return out


@pytest.fixture
def out(small_results, tmp_path):
    """Return a results folder that holds the small study."""
    return shutil.copytree(small_results, tmp_path / "results")


def holes_in(study):
    """Return what a study says that has a NaN in it, or a gap where a number should be."""
    captions = [say(chart) for chart in study._shown.charts for say in (caption_of, details_of)]
    hole = re.compile(r"\bnan\b|  | [,.;)%]|\(\)|^[ ,.;]", re.IGNORECASE)
    return [text for text in [*study.findings, *captions] if hole.search(text)]


def exact_upper_end(sums, sizes):
    """Solve Wilson's equation by bisection, and add the allowance for unseen prompts."""
    kl, count = sums.sum() / sizes.sum(), len(sums)
    parts, t = (sums - kl * sizes) / sizes.sum(), stats.t.ppf(0.975, count - 1)
    variance = parts @ parts * count / (count - 1)
    growth = max((parts**3).sum(), 0) / (parts @ parts or 1)
    reach = optimize.bisect(lambda x: x * x - t * t * (variance + growth * x), 0, 1e3, xtol=1e-15)
    return kl + np.hypot(reach, np.log(20) * kl / count)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in files if ".approxkl" not in p.parts}
