"""Writing into a results folder, without ever moving or deleting a file that is not ours.

A manifest lists what we wrote, with checksums. A study's new files are written aside, its old ones
are moved out, and only then are the new ones moved in, so the two are never mixed. The folder
itself stays where it is, since it may hold a user's files or be their working directory.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from filelock import FileLock

from approxkl._core.storage import checksum, is_plain_file, write_durably
from approxkl.study.files import FORMAT_VERSION, MANIFEST
from approxkl.study.index import index_of
from approxkl.tables.escaping import label_for, slug

Kind: TypeAlias = Literal["study", "audit", "comparison"]

INDEX = "README.md"
_WORKSPACE = ".approxkl"
CURE = "move or delete it, or choose another --out"


def workspace(out: Path) -> Path:
    """Return the hidden folder for locks, checkpoints and files not yet in place."""
    folder = out / _WORKSPACE
    folder.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(folder / ".gitignore"):
        (folder / ".gitignore").write_text("*\n")
    return folder


def prepare(out: Path, name: str, kind: Kind = "study") -> None:
    """Before any work, undo what a killed run left, and refuse a folder that cannot be written."""
    with _locked(out) if (out / _WORKSPACE).is_dir() else nullcontext():
        _check_writable(out, name, kind)


def publish(
    out: Path, name: str, files_for: Callable[[str], Mapping[str, bytes]], kind: Kind = "study"
) -> str:
    """Replace one study's files and renew the index. Return the study's name in LaTeX labels.

    `files_for` is given that label under the lock, so that no other run can take it meanwhile.
    """
    with _locked(out) as staging:
        target, new, old = out / name, staging / "new", staging / "old" / name
        label = _label_in(out, name)
        files = files_for(label)
        new.mkdir(parents=True)
        for file, content in files.items():
            write_durably(new / file, content)
        index = index_of(_manifests(out) | {name: json.loads(files[MANIFEST])})
        write_durably(staging / INDEX, _signed(index).encode())
        _check_writable(out, name, kind, files)
        target.mkdir(exist_ok=True)
        old.mkdir(parents=True)
        _move(reversed(_ours(target)), old)
        _move(_ours(new), target)
    return label


def _check_writable(out: Path, name: str, kind: Kind, files: Iterable[str] = ()) -> None:
    """Refuse if writing would lose anything."""
    target = out / name
    for path in (out, target):
        if path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file, not a folder: {CURE}")
    if target.is_symlink():
        raise ValueError(f"{target} is a link, to a folder that other runs may write: {CURE}")
    if os.path.lexists(out / INDEX) and not _is_our_index(out / INDEX):
        raise ValueError(f"{out / INDEX} was not written by approxkl, or was edited: {CURE}")
    manifest = _manifest(target) or {}
    if manifest.get("version", 0) > FORMAT_VERSION:
        raise ValueError(f"{target} was written by a later approxkl: upgrade, or {CURE}")
    held = next((one for one in get_args(Kind) if one in manifest), "study")
    if manifest and held != kind:
        other = "an audit" if held == "audit" else f"a {held}"
        raise ValueError(f"{target} holds {other}, which this {kind} would replace: {CURE}")
    listed, ours = manifest.get("files", {}), _ours(target)
    for file in sorted({"table.csv", "table.md", "table.tex", MANIFEST, *files, *listed}):
        if os.path.lexists(target / file) and target / file not in ours:
            cause = "was edited" if file in listed else "was not written by approxkl"
            raise ValueError(f"{target / file} {cause}: {CURE}")


@contextmanager
def _locked(out: Path) -> Iterator[Path]:
    """Hold the folder against other runs, and yield the place for files on their way in or out."""
    staging = workspace(out) / "staging"
    with FileLock(staging.with_name("lock")):
        _settle(out, staging)
        try:
            yield staging
        finally:
            _settle(out, staging)


def _settle(out: Path, staging: Path) -> None:
    """Finish a swap whose manifest has arrived, and undo any other. This may be killed too."""
    new = staging / "new"
    for old in list(staging.glob("old/*/")):
        target = out / old.name
        if _manifest(target) and not _manifest(new):
            if _is_our_index(out / INDEX) or not os.path.lexists(out / INDEX):
                with suppress(FileNotFoundError):  # it was moved before the kill
                    os.replace(staging / INDEX, out / INDEX)
            for path in _ours(old):
                path.unlink()
        else:
            target.mkdir(exist_ok=True)
            _move(_as_listed(target, _manifest(new)), new)
            _move(sorted(old.iterdir()), target)
        if any(old.iterdir()):  # it changed since the check, or another file has its place
            old.rename(target / f"recovered-{uuid.uuid4().hex[:8]}")
        else:
            old.rmdir()
    shutil.rmtree(new, ignore_errors=True)
    (staging / INDEX).unlink(missing_ok=True)


def _move(paths: Iterable[Path], folder: Path) -> None:
    """Move each whose place is free."""
    for path in paths:
        if not os.path.lexists(folder / path.name):
            path.rename(folder / path.name)


def _ours(folder: Path) -> list[Path]:
    """Return the files that are as the folder's manifest lists them, and last that manifest."""
    manifest = _manifest(folder) if is_plain_file(folder / MANIFEST) else None
    return [*_as_listed(folder, manifest), folder / MANIFEST] if manifest else []


def _as_listed(folder: Path, manifest: Mapping[str, Any] | None) -> list[Path]:
    listed = (manifest or {}).get("files", {})
    return [
        path
        for path in sorted(folder.iterdir())
        if path.name in listed
        and is_plain_file(path)
        and checksum(path.read_bytes()) == listed[path.name]
    ]


def _label_in(out: Path, name: str) -> str:
    """Return a study's name in LaTeX labels: the one that it has, or one that no other has."""
    manifests = _manifests(out)
    labels = {study: slug(one.get("label", study)) for study, one in manifests.items()}
    if "label" in manifests.get(name, ()):
        return labels[name]
    return label_for(name, [label for study, label in labels.items() if study != name])


def _manifests(out: Path) -> dict[str, dict[str, Any]]:
    return {
        folder.name: manifest
        for folder in out.iterdir()
        if (manifest := _manifest(folder)) and manifest["version"] <= FORMAT_VERSION
    }


def _manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return (
        manifest if isinstance(manifest, dict) and manifest.get("generator") == "approxkl" else None
    )


def _signed(index: str) -> str:
    return f"<!-- Written by approxkl; do not edit. {checksum(index.encode())[:16]} -->\n{index}"


def _is_our_index(path: Path) -> bool:
    text = path.read_text("utf-8", errors="replace") if is_plain_file(path) else ""
    return text == _signed(text.partition("\n")[2])
