"""A Dask worker that differs from the process that sends it work."""

from pathlib import Path

import pytest

distributed = pytest.importorskip("distributed")

# As bytecode does on another Python, this ends the worker that unpickles it.
MINE = """
import os

class Fatal:
    def __reduce__(self):
        return os._exit, (11,)

FATAL = Fatal()

def mine(logprob, ref_logprob):
    return FATAL and logprob - ref_logprob
"""


def claim_another_python():
    from types import SimpleNamespace

    from approxkl.study import cluster

    cluster.sys = SimpleNamespace(version_info=SimpleNamespace(major=3, minor=99))


def test_a_worker_on_another_python_is_refused_before_it_unpickles_a_job(cli):
    Path("mine.py").write_text(MINE)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": "scratch"}
    with (
        distributed.LocalCluster(n_workers=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        client.run(claim_another_python)
        flags = "--estimator", "mine=mine.py:mine", "--scheduler", cluster.scheduler_address
        status, _, error = cli("run", "schulman", *flags)
    assert status == 2 and "a worker has Python 3.99, but this process has 3." in error
