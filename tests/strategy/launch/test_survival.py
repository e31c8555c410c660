"""Jobs that are requeued, killed and cut off."""

import os
import random
import re
import time

import lightning as L
import psutil
import pytest

from benchmarks import hosts
from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, ranks
from support.jobs import SCRIPTS, Job
from support.trainers import trainer_on
from support.training import Classifier, Residual

SCRIPT = SCRIPTS / "survive.py"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken")).start_as_slurm(script=SCRIPT)
    assert job.exit_code(0) == job.exit_code(1) == 0, job.output()
    return job


def losses(job, attempt, name="losses"):
    return (job.folder / f"{name}-{attempt}").read_text().splitlines()


def restart(job, *arguments):
    job.end()
    job.assert_no_process_is_left()
    for file in job.folder.glob("*.json"):
        file.unlink()
    job.start_as_slurm(*arguments, script=SCRIPT, SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1")
    assert job.exit_code(-1) == job.exit_code(-2) == 0, job.output()


@pytest.mark.parametrize("moment", [["--step=5"], ["--step=6", "--in-validation"]], ids=["training", "validation"])
def test_slurms_requeue_signal(job, unbroken, moment):
    """`scontrol` is a stand-in, which ends the job as the real one would."""
    (control := job.folder / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {job.folder}/asked\nkill -9 $PPID\n')
    control.chmod(0o700)
    arguments = "--signal=SIGUSR1", *moment
    job.start_as_slurm(*arguments, script=SCRIPT, SLURM_JOB_ID="7", PATH=f"{job.folder}:{os.environ['PATH']}")
    assert job.exit_code() != 0 and (job.folder / "asked").read_text() == "requeue 7\n", job.output()
    assert not any(job.folder.glob("hpc_ckpt*"))  # Lightning would load that in a later `test`.
    restart(job, *arguments)
    assert losses(job, 0) + losses(job, 1) == losses(unbroken, 0)
    assert len(losses(job, 0, "scores")) == 1  # The second validation did not run to its end.
    assert losses(job, 0, "scores") + losses(job, 1, "scores") == losses(unbroken, 0, "scores")
    assert job.result(0) == unbroken.result(0)


@pytest.mark.long
def test_torchrun_restarts_two_hosts_from_the_last_checkpoint(job, unbroken):
    """The host whose rank lives on does not count the restart."""
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-id=tests", f"--rdzv-endpoint=127.0.0.1:{ranks.free_port()}"]
    for _ in range(2):
        job.start("--devices=1", "--hosts=2", "--step=5", script=SCRIPT, launcher=torchrun, GLOO_SOCKET_IFNAME="lo")
    assert job.exit_code(0) == job.exit_code(1) == 0, job.output()
    assert losses(job, 1) == losses(unbroken, 0)[4:]
    assert job.result(0) == unbroken.result(0)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(20))
def test_a_kill_at_a_random_moment_changes_nothing(job, unbroken, seed):
    draw = random.Random(seed)
    moment = [f"--step={draw.randint(1, 8)}", f"--delay={draw.uniform(0, 0.03)}", f"--rank={draw.randrange(2)}"]
    if seed % 2:
        moment = [
            f"--step={draw.choice([2, 4, 6, 8])}",
            f"--delay={draw.uniform(0, 0.01)}",
            "--rank=0",
            "--in-checkpoint",
        ]
    job.start_as_slurm(*moment, script=SCRIPT, SLURM_JOB_ID="7")
    assert job.exit_code(int(moment[2][-1])) == -9, job.output()
    restart(job, *moment)
    assert job.result(0) == job.result(1) == unbroken.result(0)


@pytest.mark.long
def test_a_cut_link_ends_the_job_and_is_named(job, pair):
    timeout, shared = 15, {"MASTER_ADDR": hosts.ADDRESSES[0], "MASTER_PORT": "29400", "LOCAL_RANK": "0"}
    for rank, host in enumerate(pair):
        arguments = "--devices=1", "--hosts=2", "--epochs=-1", f"--timeout={timeout}"
        job.start_warm(*arguments, script=SCRIPT, host=host, NODE_RANK=str(rank), **shared)
    job.wait_for("losses-0")
    hosts.call(f"ip address flush dev {hosts.LINK}", pair[1])
    cut = time.monotonic()
    assert job.exit_code(0) != 0 and job.exit_code(1) != 0
    assert time.monotonic() - cut < 3 * timeout  # against a second and third wait, not a measure
    for log in job.folder.glob("*.log"):
        assert re.search(r"CollectiveError: The \S+ over '\w+' .* a link is down", log.read_text()), log.read_text()


@pytest.mark.long
def test_every_ranks_memory_levels_off():
    """The first 1,200 steps add about 4 MB."""

    def train():
        held, module = [], Classifier(Residual(dropout=0.3))

        def note(trainer, *_):
            module.losses.clear()
            if trainer.global_step in (1300, 2300):
                held.append(psutil.Process().memory_info().rss)

        watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=note)
        trainer = trainer_on((2, 1, 1), max_epochs=-1, max_steps=2300, limit_val_batches=0, callbacks=[watch])
        trainer.fit(module, ScaleGNNDataModule(graphs.directed(), batch_size=25))
        return held[1] - held[0]

    growth = ranks.run(4, train, seconds=900)
    assert max(growth) < 1 << 20, growth  # A kilobyte kept in each step would show.
