"""`approxkl recipes` and `approxkl explain`."""

from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from approxkl._core import checks
from approxkl._core.rounding import percent, short
from approxkl._core.storage import read_toml
from approxkl._core.text import aligned, printable, wrapped
from approxkl.auditing.inspection import audit
from approxkl.catalog.recipes import DEFAULTS, RECIPES, Recipe, placed, recipe
from approxkl.cli.auditing import reading
from approxkl.inference.estimation import headline
from approxkl.io.reading import read_whole
from approxkl.io.rollouts import Rollouts
from approxkl.training import explanation


def recipes(options: Namespace) -> None:
    if options.file is None:
        _list_recipes()
        return
    rollouts, summary = _read(options)
    rows, lacks = [["recipe", "aggregation", "would log", "clamped", ""]], dict[str, str]()
    for name, one in RECIPES.items():
        found = explanation.logged(one, rollouts)
        mark = lacks.setdefault(found.lack, f"({len(lacks) + 1})") if found.lack else ""
        figures = [short(found.value, 6), percent(found.clamped)] if found.is_known else ["?", "?"]
        rows.append([name, one.aggregate, *figures, mark])
    notes = [printable(wrapped(f"{mark} {lack}", 4)) for lack, mark in lacks.items()]
    print(aligned(rows), "", *notes, summary, sep="\n")


def _list_recipes() -> None:
    rows = [["recipe", "default", "placement", "releases", "value, with d = log r"]]
    for name, one in RECIPES.items():
        releases = f"{one.releases}, then removed" if one.removed_in else one.releases
        is_default = "yes" if one in DEFAULTS.values() else ""
        rows.append([name, is_default, one.placement, releases, explanation.formula(one)])
    print(aligned(rows))


def explain(options: Namespace) -> None:
    is_file = options.recipe.lower().endswith(".toml")
    chosen = _from_file(Path(options.recipe)) if is_file else recipe(options.recipe)
    if options.placement:
        chosen = placed(chosen, options.placement)
    lines, summary = explanation.explain(chosen), []
    if options.file is not None:
        rollouts, text = _read(options)
        found, summary = explanation.logged(chosen, rollouts), ["", text]
        lines["File"] = f"what it would log is unknown. {found.lack}"
        if found.is_known:
            figures = f"{short(found.value, 6)}, with {percent(found.clamped)} of the tokens"
            lines["File"] = f"it would log {figures} clamped. {found.lack}"
    body = [wrapped(f"{key + ':':<10}{line}", 10) for key, line in lines.items()]
    title = chosen.name
    if options.recipe in DEFAULTS:
        title += f", which {options.recipe} now stands for"
    print(printable("\n".join([title, *body, *summary])))


def _from_file(path: Path) -> Recipe:
    known = [field.name for field in fields(Recipe)]
    try:
        keys = {checks.choice("key", key, known): value for key, value in read_toml(path).items()}
        if not keys:
            raise ValueError('it is empty: give at least one key, such as estimator = "k3"')
        return Recipe(str(keys.pop("name", path.stem)), **keys)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read(options: Namespace) -> tuple[Rollouts, str]:
    with reading(options, [options.file]) as choices:
        rollouts = read_whole(options.file, choices)
    found = audit(rollouts)
    best, used = found.recommended, found.fields
    summary = (
        f"From {used['policy']} and {used['reference']}, by approxkl's own token mean, "
        f"{headline(best)}."
    )
    if codes := [finding.code for finding in found.findings]:
        summary += f" `approxkl audit` has findings: {', '.join(codes)}."
    notes = [wrapped(f"note: {note}") for note in found.notes]
    return rollouts, printable("\n".join([wrapped(summary, 0), *notes]))
