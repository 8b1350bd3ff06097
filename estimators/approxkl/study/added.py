"""Estimators that are added to a study's own: loading them, and recording which code they were."""

import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from approxkl._core import checks
from approxkl._core.storage import checksum
from approxkl.catalog.functions import is_per_batch
from approxkl.catalog.selection import Chosen, Request, requests_of
from approxkl.simulation.jobs import Row
from approxkl.study.schema import as_data, under

# Findings speak of these by name, so a user's function cannot have one.
_TAKEN = (
    *("k1", "k2", "k3", "fitted", "auto", "token-k2", "token-k3", "rao-blackwell"),
    *("best λ", "clamped k3", "product", "published"),
)


@dataclass(frozen=True)
class AddedEstimators:
    requests: tuple[Request, ...] = ()
    vary: Mapping[str, Any] = field(default_factory=dict)  # values, by LABEL.PARAMETER
    # The user's modules that they use. Unknown for functions passed from Python, whose closures
    # may hold anything.
    modules: tuple[ModuleType, ...] | None = ()

    def __post_init__(self) -> None:
        for index, one in enumerate(self.requests):
            if any(one.label == other.label for other in self.requests[:index]):
                raise ValueError(f"two estimators are called {one.label!r}: label them differently")
            if one.source != one.label and (one.label in _TAKEN or one.label.startswith("λ = ")):
                raise ValueError(
                    f"the label {one.label!r} is that of a built-in estimator: choose another"
                )

    def beside(self, listed: Iterable[Request]) -> list[Request]:
        """Return a config's estimators and then these, with `vary` applied."""
        mine = {one.label: one for one in self.requests}
        requests = []
        for one in listed:
            if one.label not in mine:
                requests.append(one)
            elif mine[one.label].source != one.source:  # the user's label wins
                requests.append(replace(one, label=f"built-in {one.label}"))
        requests += self.requests
        for key, values in self.vary.items():
            label, _, parameter = key.rpartition(".")
            if not label:
                raise ValueError(f"vary: {key!r} must be LABEL.PARAMETER, as in capped.cap")
            if not any(one.label == label for one in requests):
                requests.append(_named_in(key, label, [one.label for one in requests]))
            grid = {parameter: values}
            requests = [one.varying(grid) if one.label == label else one for one in requests]
        return requests

    def described(self) -> dict[str, Row]:
        return {
            one.label: (_describe(one.source) if callable(one.source) else {"name": one.source})
            | ({"parameters": dict(one.grid)} if one.grid else {})
            for one in self.requests
        }


def _named_in(key: str, label: str, labels: list[str]) -> Request:
    """A built-in estimator or a recipe joins a study by being varied."""
    try:
        return Request.of(label, label)
    except ValueError:
        raise ValueError(
            f"vary: {key!r} must be LABEL.PARAMETER, as in capped.cap, but there is no estimator "
            f"{label!r}: {checks.suggestion(label, dict.fromkeys([*labels, 'capped']))}"
        ) from None


def from_python(estimators: Chosen | None, vary: Mapping[str, Any] | None) -> AddedEstimators:
    requests = () if estimators is None else tuple(requests_of(estimators))
    has_code = any(callable(one.source) for one in requests)
    return AddedEstimators(requests, as_data(vary or {}), None if has_code else ())


def from_command_line(specs: list[str], vary: list[str]) -> AddedEstimators:
    """Load each `label=file.py:function` or name, and read each `label.parameter=1,2,3`."""
    before, requests = set(sys.modules), []
    for spec in specs:
        label, _, target = spec.partition("=") if "=" in spec else ("", "", spec)
        file, _, name = target.rpartition(":")
        if not file and not name.endswith(".py"):
            with under(f"--estimator {spec} is not label=file.py:function"):
                requests.append(Request.of(name, label))
            continue
        if not file or not name.isidentifier():
            raise ValueError(f"--estimator {spec}: write it as label=file.py:function")
        module = _run_file(Path(file))
        if not callable(function := getattr(module, name, None)):
            defined = [n for n, v in vars(module).items() if callable(v) and not n.startswith("_")]
            raise ValueError(f"{file} has no function {name!r}: {checks.suggestion(name, defined)}")
        requests.append(Request.of(function, label or name))
    installed = [
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        str(Path(__file__).parents[1]),
    ]
    modules = [
        module
        for name, module in sorted(sys.modules.items())
        if name not in before
        and (file := getattr(module, "__file__", None) or "").endswith(".py")
        and "site-packages" not in file
        and not any(map(Path(file).is_relative_to, installed))
    ]
    if len(values := dict(map(_varied, vary))) < len(vary):
        raise ValueError("--vary names one parameter twice: give all its values at once")
    return AddedEstimators(tuple(requests), values, tuple(modules))


def _varied(spec: str) -> tuple[str, list[float]]:
    key, _, values = spec.rpartition("=")
    try:
        return key, [
            int(v) if v.strip().lstrip("-").isdigit() else float(v) for v in values.split(",")
        ]
    except ValueError:
        raise ValueError(
            f"--vary {spec}: write it as label.parameter=2,4,8, with numbers only"
        ) from None


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ValueError(f"--estimator: there is no file {path}")
    source = path.read_bytes()
    module = ModuleType(f"approxkl_user_{checksum(source)[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path.resolve()), module
    sys.path.append(str(path.resolve().parent))  # for helpers beside it
    # Cached bytecode is keyed by size and second, so it could outlive a quick edit.
    sys.dont_write_bytecode = True
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ValueError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    return module


def _describe(function: Callable[..., Any]) -> Row:
    inner = inspect.unwrap(getattr(function, "func", function))
    inner = inner if inspect.isfunction(inner) else type(inner)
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
