"""The estimators of one run of a study: those that its config lists, and those that a user adds."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from approxkl._core import checks
from approxkl._core.storage import checksum
from approxkl.catalog.built_in import BUILT_IN
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.functions import MILD, is_per_batch
from approxkl.catalog.recipes import RECIPES
from approxkl.catalog.selection import Request, by_title
from approxkl.study.schema import under


@dataclass(frozen=True)
class Lineup:
    """An estimator's *label* is its name, and its *title* adds the values of its parameters."""

    estimators: Mapping[str, Estimator]  # by title
    added: Sequence[str]  # the labels that the config does not list
    left_out: Sequence[str]  # a sentence for each added one that cannot serve
    # What the user asked for, which the manifest records.
    requests: Sequence[Request]
    vary: Mapping[str, Any]  # values, by LABEL.PARAMETER
    modules: Sequence[ModuleType]  # the user's own, if the requests were loaded from files

    @classmethod
    def of(
        cls,
        listed: Sequence[Any],
        requests: Sequence[Request],
        vary: Mapping[str, Any],
        modules: Sequence[ModuleType],
        admit: Callable[[Estimator], object],
    ) -> "Lineup":
        """Join a config's estimators and a user's.

        `admit` raises for one that cannot serve. An added one is then only left out, since one
        command may add it to many studies.
        """
        _check_labels(requests)
        with under("estimators"):
            own = [Request.of(one) for one in listed]
            labels = {one.label for one in requests}
            joined = _varied([*(one for one in own if one.label not in labels), *requests], vary)
            estimators = by_title(joined)
            for estimator in estimators.values():
                _try_out(estimator)
        added = {one.label for one in joined if all(one.source != other.source for other in own)}
        kept, left_out = {}, []
        for title, estimator in estimators.items():
            try:
                admit(estimator)
                kept[title] = estimator
            except ValueError as error:
                if estimator.name not in added:
                    raise ValueError(f"estimators: {error}") from None
                left_out.append(f"Left out: {error}.")
        added &= {estimator.name for estimator in kept.values()}
        return cls(kept, sorted(added), left_out, requests, vary, modules)

    @property
    def varied(self) -> dict[str, str]:
        """Return the columns of the parameters that were set, and those parameters' names."""
        return {f"{one.name}.{key}": key for one in self.estimators.values() for key in one.varied}

    @property
    def titles(self) -> dict[str, list[str]]:
        """Return the titles of each label."""
        titles: dict[str, list[str]] = {}
        for title, estimator in self.estimators.items():
            titles.setdefault(estimator.name, []).append(title)
        return titles

    def described(self) -> dict[str, dict[str, Any]]:
        """Say which code each of the user's estimators was."""
        described = {}
        for request in self.requests:
            if callable(request.source):
                described[request.label] = _described(request.source)
            else:
                described[request.label] = {"name": request.source}
            if request.grid:
                described[request.label]["parameters"] = dict(request.grid)
        return described


def _check_labels(requests: Sequence[Request]) -> None:
    labels = [request.label for request in requests]
    for request in requests:
        if labels.count(request.label) > 1:
            raise ValueError(f"two estimators are called {request.label!r}: label them differently")
        # Findings speak of ours by name, so in a table such a name must always mean ours.
        is_ours = request.label in BUILT_IN or request.label in RECIPES
        if is_ours and request.source not in (request.label, RECIPES.get(request.label)):
            raise ValueError(
                f"the label {request.label!r} is that of a built-in estimator: choose another"
            )


def _varied(requests: list[Request], vary: Mapping[str, Any]) -> list[Request]:
    """Give each estimator the values to try. A built-in or a recipe joins by being varied."""
    by_label = {request.label: request for request in requests}
    for key, values in vary.items():
        label, _, parameter = key.rpartition(".")
        form = f"vary: {key!r} must be LABEL.PARAMETER, as in capped.cap"
        if not label:
            raise ValueError(form)
        if label not in by_label:
            try:
                by_label[label] = Request.of(label, label)
            except ValueError:
                cure = checks.suggestion(label, dict.fromkeys([*by_label, "capped"]))
                raise ValueError(f"{form}, but there is no estimator {label!r}: {cure}") from None
            requests = [*requests, by_label[label]]
        grid = {parameter: values}
        requests = [one.varying(grid) if one.label == label else one for one in requests]
    return requests


def _try_out(estimator: Estimator) -> None:
    """Call a user's function once, so that its failure comes before any work."""
    if estimator.reads == "log-probs":
        estimator.values(MILD if estimator.per_batch else MILD.map(lambda v: v.ravel()))


def _described(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isfunction(inner):
        inner = type(inner)
    try:
        source = Path(inspect.getsourcefile(inner) or "").read_bytes()
    except (OSError, TypeError):  # typed at a prompt, or in a notebook
        try:
            source = inspect.getsource(inner).encode()
        except (OSError, TypeError):
            source = None
    return {
        "function": inner.__name__,
        "per_batch": is_per_batch(function),
        "sha256": source and checksum(source),
    }
