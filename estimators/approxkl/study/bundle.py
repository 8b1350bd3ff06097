"""The studies that come with the package."""

from pathlib import Path

from approxkl._core.storage import read_toml

STARTER = Path(__file__).with_name("starter.toml")


def bundled() -> dict[str, Path]:
    """Return them in order."""
    paths = sorted(_folder().glob("*.toml"), key=lambda path: (_order(path), path.name))
    return {path.stem: path for path in paths}


def is_bundled(path: Path) -> bool:
    return path.resolve().parent == _folder().resolve()


def _folder() -> Path:
    """Return bundled/ in a wheel, or experiments/ in a checkout."""
    package = Path(__file__).parent.parent
    in_a_wheel = package / "bundled"
    return in_a_wheel if in_a_wheel.is_dir() else package.parents[1] / "experiments"


def _order(path: Path) -> float:
    try:
        return float(read_toml(path).get("order", 100))
    except (ValueError, TypeError):  # running it will say what is wrong
        return 100
