"""`approxkl run`: check every study, and then run each under one progress bar."""

import sys
import warnings
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from tqdm import tqdm

from approxkl._core.text import printable, wrapped
from approxkl.cli import estimators
from approxkl.distributions.base import ExactnessWarning
from approxkl.simulation.jobs import Runner, on_threads
from approxkl.study import checkpoint, running
from approxkl.study.bundle import bundled
from approxkl.study.cluster import on_cluster
from approxkl.study.config import load

_CHECKING = "checked {n} settings {elapsed}"
_RUNNING = "{desc} {percentage:5.1f}%|{bar:30}| {elapsed}"
_COMPUTING = 0.9  # of a study's share of the bar; the rest is for drawing
_SECONDS_IN_A_LOG = 2, 60  # the least and the most between two bars


def run(options: Namespace) -> None:
    out = options.out
    where: AbstractContextManager[Runner] = nullcontext(on_threads(options.workers))
    studies = [load(config) for config in dict.fromkeys(options.configs) or bundled().values()]
    stems = [study.stem.lower() for study in studies]
    if clash := [study.source for study in studies if stems.count(study.stem.lower()) > 1]:
        raise ValueError(f"{' and '.join(clash)} would share a results folder: rename one")
    requests, modules = estimators.requested(options.estimator)
    vary = estimators.varied(options.vary)

    with _bar(_CHECKING, delay=2, leave=False) as bar:
        checked = [running.checked(s, requests, vary, modules, out, bar.update) for s in studies]
    if options.scheduler:
        where = on_cluster(options.scheduler, modules, partial(tqdm.write, file=sys.stderr))

    with where as runner, _bar(_RUNNING, total=len(studies)) as bar:
        for index, (study, (lineup, parts)) in enumerate(zip(studies, checked, strict=True)):
            name = printable(study.stem)
            bar.set_description_str(f"{name:<16}")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", ExactnessWarning)
                result = running.run(
                    study, lineup, out, runner, partial(_advance, bar, name, parts)
                )
            bar.n = index + 1
            notes = sorted({str(warning.message) for warning in caught})
            lines = [f"{out / name}: {study.title}"]
            lines += [wrapped(f"  - {finding}", 4) for finding in result.findings]
            lines += [wrapped(f"  note: {note}", 4) for note in notes]
            bar.write(printable("\n".join(lines)) + "\n")
            if index == 0:
                headline = result.headline
    for study in studies:
        checkpoint.forget(out, study.stem)
    print(*headline, f"The report is {out / 'README.md'}", sep="\n\n")


def _bar(layout: str, **options: Any) -> "tqdm[Any]":
    seconds = 0.1 if sys.stderr.isatty() else _SECONDS_IN_A_LOG[0]
    return tqdm(mininterval=seconds, miniters=0, bar_format=layout, **options)


def _advance(bar: "tqdm[Any]", name: str, total: int, parts: int, is_resumed: bool) -> None:
    if parts and is_resumed:
        bar.write(f"{name}: resuming after {parts:,} of {total:,} parts", file=sys.stderr)
    if not sys.stderr.isatty():  # a log gets a bar too, but redrawn ever more seldom
        least, most = _SECONDS_IN_A_LOG
        bar.mininterval = min(max(bar.format_dict["elapsed"] / 3, least), most)
    bar.update(_COMPUTING * parts / total)
