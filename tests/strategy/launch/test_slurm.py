"""SLURM as people use it. The long test starts a real one, with one node."""

import os
import shutil
import socket
import subprocess
import time
from types import SimpleNamespace
from unittest import mock

import lightning as L
import pytest
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment

from lightning_scalegnn.strategy.launch import environments
from support import ranks
from support.jobs import SECONDS, Job
from support.training import QUIET, assert_same

STEP = {"SLURM_JOB_NAME": "interactive", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1"}


@pytest.mark.filterwarnings("ignore:The `srun` command")
@pytest.mark.parametrize(
    ("variables", "world_size", "are_ranks"),
    [
        (STEP, 4, True),
        (STEP | {"SLURM_GPUS_PER_TASK": "a100:1"}, 1, True),
        (STEP | {"SLURM_JOB_NAME": "sweep"}, 4, False),  # Lightning would have taken it, had the user let it.
        (STEP, 1, False),  # independent tasks
        (STEP, 16, False),  # Each task starts ranks of its own.
        (STEP | {"SLURM_PTY_PORT": "1"}, 4, False),  # a shell
        ({"SLURM_JOB_NAME": "interactive", "SLURM_NTASKS": "4"}, 4, False),  # `salloc` without `srun`
    ],
)
def test_tasks_of_an_interactive_job_are_ranks_if_the_trainer_has_as_many(variables, world_size, are_ranks):
    with mock.patch.dict(os.environ, variables):
        assert isinstance(environments.of_this_job(LightningEnvironment(), world_size), SLURMEnvironment) == are_ranks


@pytest.mark.filterwarnings("ignore:The `srun` command")
def test_tasks_that_see_one_gpu_each_count_their_hosts_ranks():
    variables = {"SLURM_GPUS_PER_TASK": "1", "SLURM_TASKS_PER_NODE": "4(x2),3"}
    for node, expected in enumerate((4, 4, 3)):
        with mock.patch.dict(os.environ, variables, SLURM_NODEID=str(node)):
            assert environments.ranks_on_this_host(SLURMEnvironment(), 1) == expected


@pytest.mark.filterwarnings("ignore:The `srun` command")
@pytest.mark.parametrize(("plugins", "world_size"), [(list, 4), (lambda: [LightningEnvironment()], 1)])
def test_an_environment_that_the_user_chose_is_kept(plugins, world_size):
    task = {"SLURM_GPUS_PER_TASK": "1", "SLURM_TASKS_PER_NODE": "4", "SLURM_NODEID": "0"}
    with mock.patch.dict(os.environ, STEP | task, SLURM_PROCID="0", SLURM_LOCALID="0"):
        assert L.Trainer(**QUIET, strategy="scalegnn", devices=1, plugins=plugins()).strategy.world_size == world_size


@pytest.fixture
def slurm(tmp_path_factory):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))) or os.getuid():
        pytest.skip("needs root, and Debian's slurm-wlm")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    settings = f"""
        ClusterName=tests SlurmctldHost={host}(127.0.0.1) SlurmUser=root AuthInfo=socket={folder}/munge
        SlurmctldPort={ranks.free_port()} SlurmdPort={ranks.free_port()}
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
        StateSaveLocation={folder} SlurmdSpoolDir={folder} SlurmctldPidFile={folder}/c SlurmdPidFile={folder}/d
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none SlurmdParameters=config_overrides MpiDefault=none
    """
    lines = [*settings.split(), f"NodeName={host} NodeAddr=127.0.0.1 CPUs=2", "PartitionName=all Nodes=ALL Default=YES"]
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [
        f"--{name}={folder}/{file}" for name, file in (("socket", "munge"), ("key-file", "key"), ("pid-file", "m"))
    ]
    commands = ["munged", "-F", "-f", *files, f"--seed-file={folder}/seed"], ["slurmctld", "-D"], ["slurmd", "-D"]
    with (folder / "log").open("w") as log:
        daemons = [subprocess.Popen(command, env=environment, stdout=log, stderr=log) for command in commands]
    try:
        deadline = time.monotonic() + SECONDS / 3
        while b"idle\n" not in subprocess.run(["sinfo", "-ho%t"], env=environment, capture_output=True).stdout:
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(1)
        yield SimpleNamespace(variables={"SLURM_CONF": environment["SLURM_CONF"], "MASTER_ADDR": "127.0.0.1"})
    finally:
        for daemon in daemons:
            daemon.kill()


@pytest.mark.long
def test_salloc_and_then_srun_is_one_job(slurm, job, tmp_path_factory):
    alone = Job(tmp_path_factory.mktemp("alone")).start_warm("--devices=1")
    job.start(before=["salloc", "-n2", "--job-name=interactive", "srun"], **slurm.variables)
    assert job.exit_code() == 0 == alone.exit_code(), job.output()
    assert len(list(job.folder.glob("*.pid"))) == 2
    assert_same([job.result(rank)["losses"] for rank in range(2)], alone.result(0)["losses"])
