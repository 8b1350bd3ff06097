"""`approxkl run`."""

import sys
import warnings
from argparse import Namespace
from contextlib import nullcontext
from functools import partial

from tqdm import tqdm

from approxkl._core.text import printable, wrapped
from approxkl.distributions.base import ExactnessWarning
from approxkl.simulation.jobs import on_threads
from approxkl.study import added
from approxkl.study.bundle import bundled
from approxkl.study.cluster import on_cluster
from approxkl.study.loading import load
from approxkl.study.running import Plan


def run(options: Namespace) -> None:
    local = on_threads(options.workers)
    studies = [load(config) for config in dict.fromkeys(options.configs) or bundled().values()]
    names = [study.name.lower() for study in studies]
    if clash := [study.source for study in studies if names.count(study.name.lower()) > 1]:
        raise ValueError(f"{' and '.join(clash)} would share a results folder: rename one")
    mine = added.from_command_line(options.estimator, options.vary)
    is_log = not sys.stderr.isatty()
    every = 2 if is_log else 0.1
    counter = "checked {n} settings {elapsed}"
    with tqdm(delay=2, mininterval=every, miniters=0, leave=False, bar_format=counter) as bar:
        plans = [Plan.of(study, mine, options.out, bar.update) for study in studies]
    where = (
        on_cluster(options.scheduler, mine.modules or (), partial(tqdm.write, file=sys.stderr))
        if options.scheduler
        else nullcontext(local)
    )
    layout = "{desc} {percentage:5.1f}%|{bar:30}| {elapsed}"
    with (
        where as runner,
        warnings.catch_warnings(record=True) as caught,
        tqdm(total=len(plans), mininterval=every, miniters=0, bar_format=layout) as bar,
    ):
        warnings.simplefilter("always", ExactnessWarning)
        for index, plan in enumerate(plans):
            name = printable(plan.loaded.name)
            bar.set_description_str(f"{name:<16}")

            def advance(parts: int, is_resumed: bool, plan: Plan = plan, name: str = name) -> None:
                if parts and is_resumed:
                    bar.write(
                        f"{name}: resuming after {parts:,} of {plan.parts:,} parts", file=sys.stderr
                    )
                if is_log:  # it gets a bar too, but redrawn ever more seldom
                    bar.mininterval = min(max(bar.format_dict["elapsed"] / 3, every), 60)
                bar.update(0.9 * parts / plan.parts)  # the rest is for drawing

            result = plan.finish(plan.compute(runner, advance))
            bar.n = index + 1
            lines = [f"{options.out / name}: {plan.loaded.study.title}"]
            lines += [wrapped(f"  - {finding}", 4) for finding in result.findings]
            lines += [
                wrapped(f"  note: {note}", 4) for note in sorted({str(w.message) for w in caught})
            ]
            caught.clear()
            if index == 0:
                headline = result.headline
            bar.write(printable("\n".join(lines)) + "\n")
    for plan in plans:
        plan.forget()
    print(*headline, f"The report is {options.out / 'README.md'}", sep="\n\n")
