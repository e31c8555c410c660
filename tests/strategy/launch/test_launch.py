"""Every way to start the ranks trains the same model."""

import os
from datetime import timedelta

import lightning as L
import pytest
from lightning.pytorch.tuner import Tuner

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs, ranks
from support.jobs import Job
from support.training import QUIET, Classifier, assert_same


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("one")).start_warm("--devices=1")
    assert job.exit_code() == 0, job.output()
    return job


def assert_trains_like(job, one_device):
    assert job.exit_code() == 0, job.output()
    job.assert_no_process_is_left()
    assert "sync_dist" not in job.output()
    assert_same([job.result(rank)["losses"] for rank in range(2)], one_device.result(0)["losses"])
    assert_same([job.result("test")], one_device.result("test"))


def test_one_device_needs_no_process_group(one_device):
    assert not one_device.result(0)["group"]


def test_a_plain_script_starts_its_ranks_and_they_share_the_cores(job, one_device):
    assert_trains_like(job.start_warm(), one_device)
    assert [job.result(rank)["threads"] for rank in range(2)] == [max(1, len(os.sched_getaffinity(0)) // 2)] * 2


def test_a_notebook_forks_after_it_has_used_threads(job, one_device):
    assert_trains_like(job.start_warm("--notebook", "--standalone", OMP_NUM_THREADS="2"), one_device)


def test_slurms_variables(job, one_device):
    assert_trains_like(job.start_as_slurm(), one_device)


@pytest.mark.long
def test_torchrun(job, one_device):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert_trains_like(job.start(launcher=[*torchrun, f"--master-port={ranks.free_port()}"]), one_device)


@pytest.mark.long
def test_spawned_ranks_do_not_share_weights(job, one_device):
    assert_trains_like(job.start("--start-method=spawn", "--standalone"), one_device)


BAD_OPTIONS = {
    r"one of \(1, 2, 2\)": {"grid": (3, 1, 1)},
    "three sizes": {"grid": (2, 2)},
    "axis 'y' has size 0": {"grid": (2, 0, 1)},
    r"Use one of \[1, 2, 4\]": {"data_parallel": 3},
    "needs 8 for 2 replicas": {"grid": (2, 2, 1), "data_parallel": 2},
    "`start_method` is 'thread'": {"start_method": "thread"},
    "`comm_dtype` is 'int8'": {"comm_dtype": "int8"},
    "needs GPUs": {"process_group_backend": "nccl"},
    "must be a `timedelta`": {"timeout": 30},
    "must be longer than zero": {"timeout": timedelta(0)},
}


@pytest.mark.parametrize("message", BAD_OPTIONS)
def test_a_bad_option_fails_before_any_rank_starts(message):
    with pytest.raises((ValueError, TypeError), match=message):
        L.Trainer(strategy=ScaleGNNStrategy(**BAD_OPTIONS[message]), devices=4, **QUIET)


def test_lr_find_is_refused_where_its_result_would_stay_in_a_child():
    trainer = L.Trainer(strategy=ScaleGNNStrategy(start_method="fork"), devices=2, **QUIET)
    with pytest.raises(ValueError, match="lr_find"):
        Tuner(trainer).lr_find(Classifier(), datamodule=ScaleGNNDataModule(graphs.directed()))
