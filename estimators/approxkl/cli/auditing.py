"""`approxkl audit` and `approxkl compare`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path

from approxkl._core import checks
from approxkl._core.text import writable
from approxkl.auditing import comparison, inspection, steps
from approxkl.auditing.gate import gate
from approxkl.auditing.result import Audit, Run, for_json
from approxkl.io.reading import EXAMPLE, Choices, read_whole
from approxkl.io.rollouts import Rollouts

_STATUS = {"above": 1, "undecided": 3, "below": 0}  # of a run's steps, the first of these decides


@contextmanager
def reading(options: Namespace, files: list[Path]) -> Iterator[Choices]:
    """Yield the flags' choices, with a progress bar that shows once a read proves long."""
    from tqdm import tqdm

    if options.reference_file:
        if len(files) != 1:
            raise ValueError("--reference-file goes with one file of rollouts")
        files = [*files, options.reference_file]
    size = sum(file.stat().st_size for file in files if file.is_file())
    flags = {f.name: getattr(options, f.name) for f in fields(Choices) if f.name != "advance"}
    with tqdm(desc="reading", total=size, unit="B", unit_scale=True, delay=2, leave=False) as bar:
        yield Choices(**flags, advance=bar.update)


def audit(options: Namespace) -> int:
    if options.example == bool(options.files):
        raise ValueError("give either rollout files or --example")
    if options.max_kl is not None:
        checks.number("--max-kl", options.max_kl, above=0)
    if options.out:
        from approxkl.study import audit_files, folder

        folder.prepare(options.out, audit_files.NAME, "audit")
    paths = options.files or [EXAMPLE]
    last: Rollouts  # which the report of a single step draws

    def audited(rollouts: Rollouts) -> Audit:
        nonlocal last
        if options.out:
            last = rollouts
        return inspection.audit(
            rollouts,
            aggregate=options.aggregate,
            length=options.length,
            densities=options.densities,
            on_policy=options.on_policy,
        )

    with reading(options, steps.files_in(paths)[0]) as choices:
        run = steps.audit_run(paths, choices, audited)
    is_run = len(run.steps) > 1 or bool(run.passed_over) or any(path.is_dir() for path in paths)
    result: Audit | Run = run if is_run else run.steps[0][1]
    deciding = None
    if options.max_kl is not None:
        gates = [(step, gate(one, options.max_kl)) for step, one in run.steps]
        step, deciding = min(gates[::-1], key=lambda one: list(_STATUS).index(one[1].verdict))
        if len(gates) > 1:
            count = sum(one.verdict == deciding.verdict for _, one in gates)
            said = f"At {count:,} of {len(gates):,} steps, the last being step {step}: "
            deciding = replace(deciding, message=said + deciding.message)
    if options.json:
        _print_json(result.to_dict() | ({"gate": for_json(asdict(deciding))} if deciding else {}))
    else:
        print(*filter(None, [result, deciding]), sep="\n\n")
    if options.out:
        verdict = [deciding.message] if deciding else []
        if isinstance(result, Run):
            audit_files.write_run(options.out, result, verdict)
        else:
            audit_files.write_audit(options.out, result, last, verdict)
        print(f"The report is {options.out / 'README.md'}", file=sys.stderr)
    has_fault = any(finding.is_fault for _, one in run.steps for finding in one.findings)
    if options.strict and has_fault:
        return 1
    return _STATUS[deciding.verdict] if deciding else 0


def compare(options: Namespace) -> None:
    references = options.reference_file or [None]
    if len(references) > 2 or (options.policy_file and options.reference_file):
        raise ValueError("give --policy-file, or else --reference-file once or twice")
    if options.out:
        from approxkl.study import comparison_files, folder

        folder.prepare(options.out, comparison_files.NAME, "comparison")
    both = []
    for path, reference in ((options.first, references[0]), (options.second, references[-1])):
        sides = (options.policy_file, path) if options.policy_file else (path, reference)
        flags = Namespace(**vars(options) | {"reference_file": sides[1]})
        with reading(flags, [sides[0]]) as choices:
            rollouts = read_whole(sides[0], choices)
        name = str(sides[1] if options.first == options.second and sides[1] else path)
        rollouts._set("origin", replace(rollouts.origin, path=writable(name)))
        both.append(rollouts)
    settings = {name: getattr(options, name) for name in ("aggregate", "length", "on_policy")}
    result = comparison.compare(both[0], both[1], **settings)
    if options.json:
        _print_json(result.to_dict())
    else:
        print(result)
    if options.out:
        comparison_files.write_comparison(options.out, result)
        print(f"The report is {options.out / 'README.md'}", file=sys.stderr)


def _print_json(data: object) -> None:
    print(json.dumps(data, indent=1, allow_nan=False))
