"""Real MPI jobs, with MPICH's wheel and with the system's Open MPI."""

import os
import shutil
import sys
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_scalegnn import ScaleGNNStrategy
from lightning_scalegnn.comm.mpi import library
from support import graphs, ranks
from support.cases.mpi import CASES
from support.jobs import SCRIPTS, Job
from support.training import QUIET, assert_same, on_plain_lightning

MPICH = [str(Path(sys.executable).with_name("mpiexec"))]
OPEN_MPI = ["mpiexec.openmpi", "--oversubscribe", "--bind-to", "none", *["--allow-run-as-root"] * (os.geteuid() == 0)]


def assert_equals_plain_lightning(job):
    assert job.exit_code() == 0, job.output()
    outcomes = [torch.load(job.folder / f"{rank}.pt", weights_only=False) for rank in range(4)]
    for name, (build, loading, _) in CASES.items():
        assert_same([each[name] for each in outcomes], on_plain_lightning(build, graphs.directed(), loading))


def test_training_and_every_collective_over_mpich(job):
    assert_equals_plain_lightning(job.start(script=SCRIPTS / "over_mpi.py", before=[*MPICH, "-n", "4"]))


@pytest.mark.long
@pytest.mark.skipif(not shutil.which(OPEN_MPI[0]), reason="needs Debian's openmpi-bin")
def test_the_same_over_open_mpi_and_past_32_bits(job):
    environment = {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_btl": "self,vader"}
    job.start("--long", script=SCRIPTS / "over_mpi.py", before=[*OPEN_MPI, "-n", "4"], **environment)
    assert_equals_plain_lightning(job)


@pytest.mark.long
def test_mpiexec_as_a_launcher_for_gloo(job, tmp_path_factory):
    alone = Job(tmp_path_factory.mktemp("alone")).start_warm("--devices=1")
    allocation = {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "tests"}  # as under `sbatch --ntasks=2`
    assert job.start(before=[*MPICH, "-n", "2"], **allocation).exit_code() == 0 == alone.exit_code(), job.output()
    assert_same([job.result(rank)["losses"] for rank in range(2)], alone.result(0)["losses"])


@pytest.mark.long
def test_ranks_that_are_out_of_step_abort_the_job_with_the_line(job):
    assert job.start("--backend=mpi", "--fault=out-of-step", before=[*MPICH, "-n", "2"]).exit_code() != 0
    job.assert_no_process_is_left(among=2)
    assert "out of step" in job.output() and "train.py:" in job.output()


@pytest.mark.long
def test_an_error_on_one_rank_aborts_the_job_with_its_traceback(job):
    assert job.start("--backend=mpi", "--fault=raise", "--catch", before=[*MPICH, "-n", "2"]).exit_code() != 0
    job.assert_no_process_is_left(among=2)
    assert "Rank 1 aborts the job" in job.output() and 'raise KeyError("the planted fault")' in job.output()


def test_without_mpi4py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    library.load.cache_clear()
    with pytest.raises(ImportError, match="pip install mpi4py"):
        L.Trainer(strategy=ScaleGNNStrategy(process_group_backend="mpi"), **QUIET)


def test_without_its_library_only_mpi_fails():
    def attempt():
        os.environ.update(MPI4PY_LIBMPI="/no/such/libmpi.so", PMI_FD="1")
        L.Trainer(strategy="scalegnn", **QUIET)
        with pytest.raises(ImportError, match=r"MPI needs an MPI library.*pip install mpich"):
            L.Trainer(strategy=ScaleGNNStrategy(process_group_backend="mpi"), **QUIET)

    ranks.run(1, attempt)
    ranks.stop(1)
