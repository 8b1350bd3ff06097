"""Interrupted runs, and runs on a real Dask cluster on loopback."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import SMALL, snapshot
from scipy import stats

from approxkl.catalog.selection import Request
from approxkl.simulation.jobs import pack
from approxkl.study import checkpoint, provenance
from approxkl.study.bundle import bundled
from approxkl.study.config import load

LONG = SMALL.replace("samples = 500\nreplicates = 20", "samples = 6e6")
LONG = LONG.replace('"spread"', '"aggregates"')  # which it lacks, so no time goes on drawing
# Counts its calls, and hangs at the 30th block while the file `hang` exists.
MINE = """
import os, pathlib, time
from tuning import SCALE

def mine(logprob, ref_logprob):
    if logprob.size > 50_000:
        with open("calls", "a") as file:
            print(os.getpid(), file=file)
        if len(pathlib.Path("calls").read_text().split()) >= 30 and os.path.exists("hang"):
            pathlib.Path("hanging").write_text(str(os.getpid()))
            while os.path.exists("hang"):
                time.sleep(0.05)
    return SCALE * (logprob - ref_logprob) + float(pathlib.Path("offset.txt").read_text())
"""
RUN = ["run", "long.toml", "--estimator", "mine.py:mine"]
SAVING_OFTEN = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
from approxkl.study import checkpoint, cluster
checkpoint.SECONDS_BETWEEN_SAVES = 0
cluster.SECONDS_FOR_A_FIRST_WORKER = 120  # a busy machine starts them slowly
cluster.SECONDS_FOR_A_NEW_WORKER = 2
from approxkl.cli import main
raise SystemExit(main())
"""


def start(*arguments):
    command = [sys.executable, "-c", SAVING_OFTEN, *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8"
    )


def finish(*arguments):
    Path("calls").write_text("")
    with start(*arguments) as process:
        errors = process.communicate(timeout=600)[1]
    assert process.returncode == 0, errors
    return errors, len(Path("calls").read_text().split())


def wait_for(condition, *processes):
    """Wait for what these processes bring about, and fail as soon as one of them has ended."""
    for _ in range(3000):
        ended = [process for process in processes if process.poll() is not None]
        if condition():
            return
        for process in ended:
            errors = process.communicate()[1] or ""
            pytest.fail(f"{process.args} ended with status {process.returncode}\n{errors}")
        time.sleep(0.1)
    pytest.fail("it never happened")


def prepare():
    for name, text in {"long.toml": LONG, "mine.py": MINE, "tuning.py": "SCALE = 1.0"}.items():
        Path(name).write_text(text)
    Path("offset.txt").write_text("0")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("whole"))
        prepare()
        return finish(*RUN)[1], snapshot("results")


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare()
    Path("hang").touch()


def interrupt(number):
    with start(*RUN, "--workers", "2") as process:
        try:
            wait_for(
                lambda: Path("hanging").exists() and list(Path("results").glob(".approxkl/*.npz")),
                process,
            )
            process.send_signal(number)
            errors = process.communicate(timeout=120)[1]  # its threads are still hanging
        finally:
            process.kill()
    Path("hang").unlink()
    return process.returncode, errors


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """Return a function that fills the working folder as a signal left it. Each is sent once."""

    @functools.cache
    def left_by(number):
        with contextlib.chdir(tmp_path_factory.mktemp("interrupted")):
            prepare()
            Path("hang").touch()
            return Path.cwd(), interrupt(number)

    def copy(number):
        folder, outcome = left_by(number)
        shutil.copytree(folder, Path.cwd(), dirs_exist_ok=True)
        return outcome

    return copy


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_and_writes_the_same_bytes(uninterrupted, interrupted, number):
    status, errors = interrupted(number)
    assert status == (130 if number == signal.SIGINT else -number) and "Traceback" not in errors
    assert snapshot("results") == {}
    errors, calls = finish(*RUN)
    assert "resuming" in errors and calls < uninterrupted[0]
    assert snapshot("results") == uninterrupted[1]
    assert not list(Path("results").glob(".approxkl/*.npz"))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("long.toml", "title", "seed = 1\ntitle"),
        ("mine.py", "SCALE * ", "SCALE / "),
        ("tuning.py", "1.0", "2.0"),
        ("offset.txt", "0", "1"),
    ],
)
def test_nothing_is_reused_after_a_change(uninterrupted, interrupted, name, old, new):
    interrupted(signal.SIGKILL)
    Path(name).write_text(Path(name).read_text().replace(old, new))
    errors, calls = finish(*RUN)
    assert "resuming" not in errors and calls == uninterrupted[0]


def test_the_packages_own_code_is_part_of_a_checkpoints_name(tmp_path, monkeypatch):
    def name():
        study = load("schulman")
        lineup = study.lineup()
        return checkpoint.path_for(tmp_path, study, lineup, provenance.described(study, lineup))

    before = name()
    monkeypatch.setattr(provenance, "source_checksum", lambda: "edited")
    assert name() != before


@pytest.fixture
def cluster(prepared):
    pytest.importorskip("distributed")
    dask, local = (
        [sys.executable, "-m", "dask"],
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    quiet = {
        "stderr": subprocess.DEVNULL,
        "env": os.environ | {"PYTHONSAFEPATH": "1"},
    }  # workers cannot import ours
    processes = [
        subprocess.Popen(
            [*dask, "scheduler", *local, "--port", "0", "--scheduler-file", "s.json"], **quiet
        )
    ]
    try:
        wait_for(
            lambda: Path("s.json").exists() and Path("s.json").read_text().rstrip().endswith("}"),
            *processes,
        )
        address = json.loads(Path("s.json").read_text())["address"]
        command = [*dask, "worker", address, *local, "--nthreads", "1", "--no-nanny"]

        def add_worker():
            processes.append(subprocess.Popen(command, **quiet))
            return processes[-1]

        yield address, add_worker
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_that_loses_a_worker_gives_the_local_result(uninterrupted, cluster):
    address, add_worker = cluster
    workers = add_worker(), add_worker()
    with start(*RUN, "--scheduler", address) as process:
        try:
            wait_for(
                lambda: Path("hanging").exists() and Path("hanging").read_text(), process, *workers
            )
            os.kill(int(Path("hanging").read_text()), signal.SIGKILL)
            Path("hang").unlink()
            errors = process.communicate(timeout=600)[1]
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert snapshot("results") == uninterrupted[1]
    assert len(set(Path("calls").read_text().split()) - {str(process.pid)}) == 2


def test_a_worker_that_joins_later_gets_work_beyond_the_first_ones_share(cluster):
    address, add_worker = cluster
    # One thread has 4 tasks of 32 blocks in flight, and this one hangs in the first of them.
    Path("long.toml").write_text(LONG.replace("6e6", "2e7"))
    Path("mine.py").write_text(MINE.replace(">= 30", "== 30"))
    first = add_worker()
    with start(*RUN, "--scheduler", address) as process:
        try:
            wait_for(lambda: Path("hanging").exists(), process, first)
            late = add_worker()
            wait_for(
                lambda: Path("calls").read_text().split().count(str(late.pid)) > 3 * 32,
                process,
                first,
                late,
            )
            Path("hang").unlink()
            errors = process.communicate(timeout=600)[1]
        finally:
            process.kill()
    assert process.returncode == 0, errors


def test_a_cluster_that_loses_every_worker_says_so_and_ends(cluster):
    address, add_worker = cluster
    only = add_worker()
    with start(*RUN, "--scheduler", address) as process:
        try:
            wait_for(lambda: Path("hanging").exists(), process, only)
            only.kill()
            errors = process.communicate(timeout=600)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and "has no workers: waiting 2 s" in errors
    assert "no worker for 2 s" in errors and "run again to resume" in errors


def test_every_kind_of_job_can_be_sent_to_a_cluster():
    cloudpickle = pytest.importorskip("cloudpickle")
    own = {"q": stats.t(5), "p": {"family": "mixture", "components": [stats.t(4), stats.t(9)]}}
    mine = [Request.of(lambda a, b, by=1: by * (a - b), "mine")]
    for config in [*bundled().keys() - {"grpo", "schulman"}, {"pairs": own}]:
        study = load(config)
        job = next(study.jobs(study.lineup(mine, {"mine.by": [1, 2]})))
        sent = cloudpickle.loads(cloudpickle.dumps(job.run))
        assert pack(job.rows(sent(0))).tobytes() == pack(job.rows(job.run(0))).tobytes()


def test_an_unreachable_scheduler_gets_a_clear_error(cli):
    pytest.importorskip("distributed")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, error = cli(
            "run", "schulman", "--scheduler", f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        )
    assert status == 2 and "no Dask scheduler answers" in error
