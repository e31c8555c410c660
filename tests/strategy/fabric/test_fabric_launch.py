"""Each way of starting a plain loop's ranks gives one device's numbers, and a fault ends them all."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from support import loops, ranks
from support.jobs import SCRIPTS

SCRIPT = SCRIPTS / "loop.py"


@pytest.fixture(scope="module")
def expected():
    model, optimizer = loops.built(table=True)
    losses = []
    for batch in loops.sampled(batch_size=24):
        optimizer.zero_grad()
        loss = loops.loss_of(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return pytest.approx([*losses, float(model.table.weight.detach().sum())], rel=1e-3)


def assert_done(job, expected, processes=1):
    assert [job.exit_code(index) for index in range(processes)] == [0] * processes, job.output()
    assert job.result("result") == expected
    job.assert_no_process_is_left(2)
    assert "Error" not in job.output()


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.long) for m in ("spawn", "forkserver"))]
)
def test_children_hand_their_result_to_the_caller(job, expected, method):
    assert_done((job.start_warm if method == "fork" else job.start)(method, script=SCRIPT), expected)


@pytest.mark.long
def test_a_childs_exception_reaches_the_caller(job):
    assert job.start_warm("fork", "raise 1", script=SCRIPT).exit_code() == 1
    assert 'The caller caught "a rank\'s own fault"' in job.output()
    job.assert_no_process_is_left(3)


@pytest.mark.long
def test_the_script_starts_its_own_ranks(job, expected):
    assert_done(job.start("popen", script=SCRIPT), expected)


@pytest.mark.long
def test_a_script_that_builds_pygs_sequential_runs_once(job):
    assert job.start(script=SCRIPTS / "unguarded.py").exit_code() == 0, job.output()
    assert (job.folder / "runs.txt").read_text() == "2 3\n"


@pytest.mark.long
def test_under_slurm(job, expected):
    assert_done(job.start_as_slurm("popen", script=SCRIPT, is_warm=False), expected, processes=2)


@pytest.mark.long
@pytest.mark.parametrize("method", ["popen", "cli"])
def test_under_torchrun_and_fabric_run(job, expected, method):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    as_fabric_run = {"LT_CLI_USED": "1"} if method == "cli" else {}
    job.start(method, script=SCRIPT, launcher=[*launcher, f"--master-port={ranks.free_port()}"], **as_fabric_run)
    assert_done(job, expected)


@pytest.mark.long
def test_under_mpiexec(job, expected):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("MPI is not installed.")
    assert_done(job.start("mpi", script=SCRIPT, before=[mpiexec, "-n", "2"]), expected)


@pytest.mark.long
@pytest.mark.parametrize(
    "fault, message",
    [
        ("raise 1", "Rank 1 failed at"),
        ("kill 1", "CollectiveError"),
        ("leave 0", "reduce_boolean_decision"),
        ("leave 1", "reduce_boolean_decision"),
    ],
)
def test_a_fault_ends_every_rank(job, fault, message):
    job.start("popen", fault, script=SCRIPT)
    assert job.exit_code() != 0
    job.assert_no_process_is_left(2)
    assert message in job.output() or (fault == "kill 1" and "terminated with code" in job.output())


@pytest.mark.long
def test_rank_zero_outlasts_a_rank_that_is_slow_to_finish(job):
    assert job.start("popen", "linger 1", script=SCRIPT).exit_code() == 0
    job.assert_no_process_is_left(2)
    assert "TCPStore" not in job.output()


@pytest.mark.long
@pytest.mark.parametrize(
    "method, number, targets",
    [
        ("popen", signal.SIGTERM, ["rank 0"]),
        ("popen", signal.SIGTERM, ["rank 1"]),
        ("fork", signal.SIGTERM, ["rank 1"]),
        ("fork", signal.SIGTERM, ["script", "rank 0", "rank 1"]),
        ("forkserver", signal.SIGTERM, ["script"]),
        ("forkserver", signal.SIGKILL, ["script"]),
    ],
)
def test_a_signal_ends_every_rank_and_leaves_the_checkpoint_whole(job, method, number, targets):
    (job.start_warm if method == "fork" else job.start)(method, "save slowly", script=SCRIPT)
    job.wait_for("writing")
    start = time.monotonic()
    for pid in list(map(job.result, targets)):
        with suppress(ProcessLookupError):  # An earlier signal may have ended it.
            os.kill(pid, number)
    assert job.exit_code() != 0
    job.assert_no_process_is_left(2)
    assert time.monotonic() - start < (20 if number == signal.SIGTERM else 40)
    saved = torch.load(job.folder / "loop.ckpt")
    assert saved["steps"] == 1 and saved["model"].keys() == loops.built(table=True)[0].state_dict().keys()
