"""Whatever a run deletes, it wrote: from any working directory, and after any failure."""

import errno
import hashlib
import json
import os
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from conftest import ROOT, SMALL, snapshot
from hypothesis import given, settings
from hypothesis import strategies as st

import approxkl as akl

CONFIG = tomllib.loads(SMALL)
TINY = """
samples = 10
estimators = "k1"
figures = ["aggregates"]  # which this pair lacks, so no time goes on drawing

[[pairs]]
q = { family = "categorical", probs = [0.7, 0.3] }
p = { family = "categorical", probs = [0.5, 0.5] }
"""
# Every call that changes a folder, or completes a file.
STEPS = ("rename", "replace", "unlink", "mkdir", "rmdir", "fsync")


def tiny(seed):
    return tomllib.loads(TINY) | {"seed": seed}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Return what an undisturbed run writes, for each of three seeds."""
    folders = [tmp_path_factory.mktemp("whole") for _ in range(3)]
    for seed, folder in enumerate(folders):
        akl.run_study(tiny(seed), out=folder)
    return [snapshot(folder) for folder in folders]


class Killed(BaseException):
    pass


@contextmanager
def failing(step, error):
    """Fail at that step, and yield a list of the failures. After a kill, nothing more is done."""
    steps, failures = count(), []

    def guard(real):
        def call(*arguments, **options):
            if next(steps) == step or (failures and error is Killed):
                failures.append(step)
                raise error(errno.ENOSPC, "No space left on device")
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(error):
        for name in STEPS:
            patch.setattr(os, name, guard(getattr(os, name)))
        yield failures


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt, Killed])
def test_a_failure_at_any_step_leaves_the_old_files_or_the_new(tmp_path, versions, error):
    outcomes = set()
    akl.run_study(tiny(0), out=tmp_path / "first")
    for step in count():
        out = shutil.copytree(tmp_path / "first", tmp_path / str(step))
        with failing(step, error) as failures:
            akl.run_study(tiny(1), out=out)
        if not failures:
            break
        if error is Killed:  # some files may be missing, until any run comes by
            left = snapshot(out / "study").items()
            assert any(all(one[f"study/{k}"] == v for k, v in left) for one in versions)
            (out / "another").touch()
            (tmp_path / "another.toml").write_text(TINY)
            with pytest.raises(ValueError, match="is a file"):
                akl.run_study(tmp_path / "another.toml", out=out)
            (out / "another").unlink()
        outcomes.add(versions.index(snapshot(out)))
    assert outcomes == {0, 1} and step > 20


PLACES = ["", "results", "results/study", "results/study/a/b", "results/.approxkl/staging"]
WAYS = st.sampled_from(["absolute", "relative", "linked"])
RUNS = st.tuples(
    st.sampled_from(PLACES),  # the working directory
    WAYS,
    st.integers(0, 60),  # the step that fails, if the run gets there
    st.sampled_from([OSError, KeyboardInterrupt, Killed]),
    st.lists(st.sampled_from([*PLACES, "results/study/old/study", "results/study/.approxkl"])),
)


@settings(max_examples=40)
@given(runs=st.lists(RUNS, min_size=1, max_size=4))
def test_no_run_or_retry_touches_a_file_of_the_users(tmp_path_factory, versions, runs):
    root, mine = tmp_path_factory.mktemp("home"), {}
    (root / "results").mkdir()
    (root / "link").symlink_to("results")
    with pytest.MonkeyPatch.context() as patch:
        for number, (place, way, step, error, folders) in enumerate(runs):
            for folder in [place, *folders]:
                (root / folder).mkdir(parents=True, exist_ok=True)
                path = root / folder / f"notes{len(mine)}.txt"
                path.write_text(path.name)
                mine[path] = path.stat().st_ino
            patch.chdir(root / place)
            out = root / ("link" if way == "linked" else "results")
            with failing(step, error):
                akl.run_study(tiny(number % 2), out=out if way == "absolute" else relative(out))
            assert Path().samefile(root / place)
            assert {path: path.stat().st_ino for path in mine} == mine
        akl.run_study(tiny(2), out=relative(root / "results"))
    assert all(path.read_text() == path.name for path in mine)
    ours = {name: v for name, v in snapshot(root / "results").items() if "notes" not in name}
    assert ours == versions[2]


def relative(path):
    return os.path.relpath(path, Path.cwd())


def test_runs_from_inside_the_studys_folder_keep_its_notes(cli, tmp_path):
    inside = tmp_path / "results/s"
    inside.mkdir(parents=True)
    (inside / "notes.txt").write_text("mine")
    (inside / "s.toml").write_text(TINY)
    os.chdir(inside)
    assert [cli("run", "s.toml", "--out", "..")[0] for _ in range(2)] == [0, 0]
    os.chdir(tmp_path)
    assert cli("run", "results/s/s.toml")[0] == 0
    assert (inside / "notes.txt").read_text() == "mine" and (inside / "table.csv").exists()


@pytest.mark.parametrize("since", ["nothing", "an empty folder", "other notes", "a whole study"])
def test_a_folder_that_an_earlier_release_stranded_gives_its_files_back(tmp_path, versions, since):
    akl.run_study(tiny(0), out=tmp_path)
    (tmp_path / "study/drafts").mkdir()
    (tmp_path / "study/drafts/notes.txt").write_text("mine")
    stranded = tmp_path / ".approxkl/staging/old/study"
    shutil.copytree(tmp_path / "study", stranded)
    shutil.rmtree(tmp_path / ("study/drafts" if since == "a whole study" else "study"))
    if since in ("an empty folder", "other notes"):
        (tmp_path / "study").mkdir()
    if since == "other notes":
        (tmp_path / "study/drafts").write_text("mine too")
    akl.run_study(tiny(1), out=tmp_path)
    files = snapshot(tmp_path)
    assert [name.split("/")[-1] for name in files if files[name] == b"mine"] == ["notes.txt"]
    assert (b"mine too" in files.values()) == (since == "other notes")
    assert versions[1].items() <= files.items()


def test_a_run_replaces_its_own_files_and_keeps_all_others(out):
    shutil.copytree(ROOT / "results/schulman", out / "schulman")
    (out / "study/drafts").mkdir()
    for name in ("notes.txt", "study/notes.txt", "study/drafts/table.csv"):
        (out / name).write_text("mine")
    akl.run_study(CONFIG | {"figures": ["sign"]}, out=out)
    files = snapshot(out)
    assert list(files.values()).count(b"mine") == 3
    assert "study/sign.png" in files and "study/spread.png" not in files
    assert b"## Schulman" in files["README.md"] and b"## Small" in files["README.md"]


@pytest.mark.parametrize(
    "name", ["README.md", "study/table.csv", "study/manifest.json", "study/sign.png"]
)
def test_a_file_that_we_did_not_write_is_never_overwritten(out, name):
    with (out / name).open("a") as file:
        file.write("mine")
    before = snapshot(out)
    with pytest.raises(ValueError, match="move or delete it"):
        akl.run_study(CONFIG | {"figures": ["sign"]}, out=out)
    assert snapshot(out) == before


@pytest.mark.parametrize("name", ["README.md", "study/table.csv", "study/manifest.json"])
def test_a_link_in_the_place_of_our_file_is_the_users(out, name):
    (out / name).rename(out.parent / "kept")
    (out / name).symlink_to(out.parent / "kept")
    with pytest.raises(ValueError, match="move or delete it"):
        akl.run_study(CONFIG, out=out)
    assert (out / name).is_symlink()


def test_a_folder_of_a_later_version_is_never_overwritten(out):
    path = out / "study/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"version": 99}))
    before = snapshot(out)
    with pytest.raises(ValueError, match="written by a later approxkl"):
        akl.run_study(CONFIG, out=out)
    assert snapshot(out) == before
    with pytest.raises(ValueError, match="written by a later approxkl"):
        akl.read_study(out / "study")


@pytest.mark.parametrize("order", [1, -1])
def test_an_audit_and_a_study_never_replace_each_other(cli, order):
    Path("audit.toml").write_text(TINY)
    first, second = [("run", "audit.toml"), ("audit", "--example")][::order]
    assert cli(*first, "--out", "o")[0] == 0
    before = snapshot("o")
    status, _, error = cli(*second, "--out", "o")
    assert status == 2 and "would replace" in error and snapshot("o") == before


def test_runs_at_once_never_mix_their_files_or_share_a_label(tmp_path):
    configs = [tmp_path / name for name in ("a_b.toml", "a-b.toml", "a b.toml")]
    for config in configs:
        config.write_text(TINY)
    with ThreadPoolExecutor(6) as pool:
        jobs = [*configs, *map(tiny, range(9))]
        list(pool.map(lambda config: akl.run_study(config, out=tmp_path / "o"), jobs))
    labels = set()
    for name in ("a_b", "a-b", "a b", "study"):
        files = snapshot(tmp_path / "o" / name)
        manifest = json.loads(files.pop("manifest.json"))
        assert manifest["files"] == {k: hashlib.sha256(v).hexdigest() for k, v in files.items()}
        labels.add(manifest["label"])
    assert len(labels) == 4


def test_a_redrawn_figure_survives_a_failure_and_a_retry(out, tmp_path):
    study, figs = akl.read_study(out / "study"), tmp_path / "figs"
    study.figure("spread", out=figs)
    os.link(figs / "spread.pdf", tmp_path / "submitted.pdf")
    submitted = (tmp_path / "submitted.pdf").read_bytes()
    with failing(8, OSError) as failures:
        study.figure("spread", width=3, out=figs)
    assert failures and (figs / "spread.pdf").read_bytes() != submitted
    study.figure("spread", width=3, out=figs)
    assert len(snapshot(figs)) == 4 and (tmp_path / "submitted.pdf").read_bytes() == submitted
