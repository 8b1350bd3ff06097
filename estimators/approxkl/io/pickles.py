"""Loading what `torch.save` wrote, without running any of the file's code.

torch's restricted unpickler builds the tensors. Every other class is replaced by a stand-in that
only keeps its arguments, from which NumPy's arrays are then rebuilt.
"""

import importlib
import pickle
import re
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from approxkl._core import extras
from approxkl.io.columns import Unloaded

# The unpickler puts items only into a true dict or list.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
    "builtins.bytes": lambda *_: b"",  # which pickle calls only for an empty string of them
}
_CURE = "save a plain dict of tensors or arrays, with torch.save's defaults"


def load_torch(file: IO[bytes]) -> Any:
    torch = extras.require("torch", extra="torch", purpose="reading .pt")
    if torch.__version__ < "2.10":
        raise ValueError("torch before 2.10 can run code from a .pt file: upgrade it, or use .npz")
    _check_protocol(file.name)
    try:
        with torch.serialization.safe_globals(_stand_ins(file.name, torch)):
            return _plain(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        cause = error.__context__ or error  # without torch's advice to trust the file
        raise ValueError(f"torch cannot load it safely ({cause}): {_CURE}") from None


def _check_protocol(path: str) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            start = archive.open(names[0]).read(2) if names else b""
    else:
        with open(path, "rb") as file:
            start = file.read(2)
    if len(start) < 2 or not start.startswith(pickle.PROTO):
        raise ValueError("it is damaged or cut short, or torch.save did not write it")
    if start[1] > 3:
        raise ValueError(
            f"it has pickle protocol {start[1]}, which torch cannot load safely: {_CURE}"
        )


def _stand_ins(path: str, torch: Any) -> list[tuple[Callable[..., Any], str]]:
    if not zipfile.is_zipfile(path):  # torch cannot list the classes in its format of before 1.6
        return []
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint
    if any(name.startswith("torch._dynamo.") for name in foreign(path)):
        # Loading a jagged tensor imports this, which allows a class of its own. If that name had
        # a stand-in by then, the order of a set would decide between the two.
        importlib.import_module("torch._dynamo")
    return [(_STAND_INS.get(name, Unloaded), name) for name in foreign(path)]


def _plain(value: Any) -> Any:
    """Rebuild NumPy's arrays and scalars, and turn jagged tensors and object arrays into lists."""
    match value:
        case dict():
            return {key: _plain(one) for key, one in value.items()}
        case list() | tuple() if not set(map(type, value)) <= {float, int, bool, str}:
            return list(map(_plain, value))
        case Unloaded(state=(1, (_,), Unloaded(), _, list(items))):
            return _plain(items)
        case Unloaded(state=(1, shape, kind, is_fortran, bytes(data))) if dtype := _dtype_of(kind):
            return (
                np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy()
            )
        case Unloaded(arguments=(kind, bytes(data))) if dtype := _dtype_of(kind):
            return np.frombuffer(data, dtype)[0] if data else ""
    return list(value.unbind()) if getattr(value, "is_nested", False) else value


def _dtype_of(kind: Any) -> str | None:
    """Spell a pickled dtype, if it is one of numbers or text."""
    match kind:
        case Unloaded(arguments=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            return order + code if re.fullmatch(r"[biufU]\d+", code) else None
    return None
