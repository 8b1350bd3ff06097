"""`--estimator` and `--vary`: a user's estimators, loaded from their files."""

import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from approxkl._core import checks
from approxkl._core.storage import checksum
from approxkl.catalog.selection import Request
from approxkl.study.schema import under

_PACKAGE = str(Path(__file__).parents[1])


def requested(specs: list[str]) -> tuple[list[Request], list[ModuleType]]:
    """Load each `label=file.py:function` or name. Return too the user's modules that they use."""
    before = set(sys.modules)
    requests = [_request(spec) for spec in specs]
    loaded = [sys.modules[name] for name in sorted(sys.modules.keys() - before)]
    return requests, [module for module in loaded if _is_the_users(module)]


def varied(specs: list[str]) -> dict[str, list[float]]:
    """Read each `label.parameter=1,2,3`."""
    values = dict(map(_varied, specs))
    if len(values) < len(specs):
        raise ValueError("--vary names one parameter twice: give all its values at once")
    return values


def _request(spec: str) -> Request:
    label, target = spec.split("=", 1) if "=" in spec else ("", spec)
    file, _, name = target.rpartition(":")
    if not file and not name.endswith(".py"):
        with under(f"--estimator {spec} is not label=file.py:function"):
            return Request.of(name, label)
    if not file or not name.isidentifier():
        raise ValueError(f"--estimator {spec}: write it as label=file.py:function")
    module = _run_file(Path(file))
    function = getattr(module, name, None)
    if not callable(function):
        defined = [n for n, v in vars(module).items() if callable(v) and not n.startswith("_")]
        raise ValueError(f"{file} has no function {name!r}: {checks.suggestion(name, defined)}")
    return Request.of(function, label or name)


def _is_the_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    installed = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), _PACKAGE]
    is_installed = "site-packages" in file or any(map(Path(file).is_relative_to, installed))
    return file.endswith(".py") and not is_installed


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
