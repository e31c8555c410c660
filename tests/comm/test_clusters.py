"""Several hosts: placement, two levels, agreement at start-up, staging and the doctor."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch_geometric.nn import GCN

from benchmarks import hosts
from lightning_scalegnn import ScaleGNNDataModule, planner
from lightning_scalegnn.checking import cluster
from lightning_scalegnn.cli import main
from lightning_scalegnn.comm import grid as grids
from lightning_scalegnn.comm import hierarchy
from lightning_scalegnn.comm import hosts as surveys
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.session import agreement
from lightning_scalegnn.utils.units import format_seconds
from scalegnn_kernels.gpu import picks
from support import DATA, graphs, ranks
from support.jobs import Job
from support.trainers import trainer_on
from support.training import Classifier, Embedded, assert_same, on_grid, on_plain_lightning, outcome

STORE, TYPED_STORE = (DATA / f"store_version_{version}" for version in (1, 2))


class Manual(Classifier):
    """Its gradients leave, in a thread, before the step has ended."""

    automatic_optimization = property(lambda self: False)

    def __init__(self):
        super().__init__(GCN(graphs.FEATURES, 300, 4, graphs.CLASSES))

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


def as_two_hosts(function, *args):
    """With the ranks numbered round robin."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCALEGNN_HIERARCHY", "1")
        for module in (grids, surveys):
            patch.setattr(module, "host_name", lambda: f"host {int(os.environ['RANK']) % 2}")
        return function(*args)


@pytest.mark.parametrize(
    "build, grid", [(Classifier, (4, 1, 1)), (Classifier, (1, 2, 2)), (Classifier, (1, 4, 1)), (Embedded, (2, 1, 2))]
)
def test_placed_ranks_train_as_one_device(build, grid):
    arguments = build, graphs.directed(), {"batch_size": 25}
    got = ranks.run(4, as_two_hosts, outcome, *arguments, {"grid": grid, "strict": True})
    assert_same(got, on_plain_lightning(*arguments))


@pytest.mark.parametrize("build, grid, replicas", [(Embedded, (1, 1, 1), 4), (Manual, (2, 1, 1), 2)])
def test_replicas_in_two_levels_train_as_on_one_host(build, grid, replicas):
    arguments = build, graphs.directed(), {"batch_size": 25}
    got = ranks.run(4, as_two_hosts, outcome, *arguments, {"grid": grid, "strict": True})
    assert_same([each["weights"] for each in got], on_grid(grid, *arguments, replicas=replicas)[0]["weights"])


def test_a_replica_stays_on_a_host_and_a_sum_leaves_it_once():
    def look():
        world = grids.World(torch.device("cpu"))
        before = world.ledger.bytes_sent.copy()
        world.gradients.start_all_reduce(values := torch.ones(1000))()
        sent = world.ledger.bytes_sent - before
        replica = grids.Grid(world, grids.GridShape(2, data=2)).replica.members
        return replica, sent["gradients, across hosts"], values.unique().tolist()

    assert ranks.run(4, as_two_hosts, look) == [([0, 2], 2000, [4]), ([1, 3], 2000, [4])] * 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_no_clock_decides_how_a_deterministic_run_adds(deterministic):
    def timings():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SCALEGNN_HIERARCHY", "auto")
            patch.setattr(Group, "least_seconds", timer := mock.Mock(return_value=1e-3))
            trainer = trainer_on("auto", max_steps=1, deterministic=deterministic)
            try:
                trainer.fit(Classifier(), ScaleGNNDataModule(graphs.directed(), 25))
            finally:
                torch.use_deterministic_algorithms(False)
        return timer.call_count

    assert ranks.run(4, as_two_hosts, timings) == [0 if deterministic else 3] * 4


@pytest.mark.parametrize("of_rank", [[0, 0, 0, 3], [0, 0, 0, 0], [0, 1, 2, 3]])
def test_uneven_hosts_work_in_one_level(of_rank):
    assert hierarchy.by_host(np.arange(4)[None], of_rank) is None


def fit_differently(what):
    is_odd, data = os.environ["RANK"] == "1", graphs.directed()
    data.x[5, 0] += is_odd and what == "`x`"
    data.edge_index = data.edge_index.flip(0) if is_odd and what == "edges" else data.edge_index
    datamodule = ScaleGNNDataModule(data, 25, seed=int(is_odd and what == "`seed`"))
    grid = (1, 2, 1) if is_odd and what == "`grid`" else (2, 1, 1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="The ranks differ") as error:
        patch.setattr(agreement, "versions", lambda: {"the version of torch": is_odd and what == "torch"})
        trainer_on(grid, max_epochs=1 + (is_odd and what == "`max_epochs`")).fit(Classifier(), datamodule)
    return str(error.value)


@pytest.mark.parametrize("what", ["`x`", "edges", "`seed`", "`grid`", "torch", "`max_epochs`"])
def test_ranks_that_differ_are_caught(what):
    for message in ranks.run(2, fit_differently, what):
        assert f"{what}: it is" in message and "on ranks [1]" in message


@pytest.mark.parametrize("store", [STORE, TYPED_STORE])
def test_a_store_is_staged_once_and_mended(store, tmp_path):
    def staged():
        datamodule = ScaleGNNDataModule(store, stage_dir=tmp_path)
        datamodule.predict_dataloader()
        return next(iter(datamodule.predict_dataloader())).num_nodes, {m.path for m in psutil.Process().memory_maps()}

    (count, mapped), _ = ranks.run(2, staged)
    [copy] = tmp_path.glob("store*")
    assert count == next(iter(ScaleGNNDataModule(store).predict_dataloader())).num_nodes
    assert any(path.startswith(str(copy)) for path in mapped)
    inode, lost = copy.stat().st_ino, next(copy.rglob("indptr.bin"))
    assert staged()[0] == count and copy.stat().st_ino == inode
    lost.unlink()
    assert staged()[0] == count and lost.exists()


def test_bad_staging_is_refused(tmp_path):
    with pytest.raises(ValueError, match="`stage_dir` copies a store"):
        ScaleGNNDataModule(graphs.directed(), stage_dir=tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Set `stage_dir` to a writable folder"):
        ScaleGNNDataModule(STORE, stage_dir=tmp_path / "file").predict_dataloader()


def test_one_host_listens_on_loopback_alone(tmp_path):
    job = Job(tmp_path).start_warm()
    try:
        assert job.exit_code() == 0, job.output()
    finally:
        job.end()
    assert {address for rank in range(2) for address in job.result(rank)["listens"]} == {"127.0.0.1"}


def test_the_doctor_measures_for_the_planner(tmp_path):
    def examine():
        main(["doctor", "--grid", "2", "1", "2", "--output", str(tmp_path / "rates.json")])

    ranks.run(4, as_two_hosts, examine)
    ranks.stop(4)  # The command has muted its warnings.
    assert planner.read_rates(tmp_path / "rates.json").keys() == {"latency", "bandwidth", "local_bandwidth"}


def test_the_doctor_shows_what_the_card_has_picked(tmp_path):
    def examine():
        card = picks.Card(lambda _: "Planted 80GB", clock=lambda call: call())
        with mock.patch.dict(picks.CARDS, cpu=card), mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path)):
            forms = {"first": lambda: 0.004, "second": lambda: 0.002, "torch": lambda: 0.003}
            picks.pick("product.multiply", "float32, width 16", "", torch.device("cpu"), forms, heats={})
            with redirect_stdout(io.StringIO()) as printed:
                main(["doctor"])
        return printed.getvalue()

    first, second = ranks.run(2, examine)
    ranks.stop(2)
    assert f"product.multiply, float32, width 16: second, {format_seconds(0.002)}, 1.50 times as fast as torch" in first
    assert str(tmp_path) in first and not second


def test_the_doctor_finds_a_wrong_collective():
    def examine():
        world = grids.World(torch.device("cpu"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Group, "broadcast", lambda *_: None)
            return cluster.survey(grids.Grid(world, grids.GridShape(2)))["wrong"]

    for wrong in ranks.run(2, examine):
        assert wrong and all(finding.startswith("broadcast") for finding in wrong)


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"bandwidth": 0}', '{"speed": 1}', '{"latency": "1"}', '{"latency": NaN}']
)
def test_a_bad_file_of_rates_is_refused(text, tmp_path):
    (path := tmp_path / "rates.json").write_text(text)
    with pytest.raises(ValueError, match="scalegnn doctor --output"):
        planner.read_rates(path)


@pytest.mark.long
def test_the_doctor_under_torchrun_on_two_hosts_with_empty_kernel_caches(pair, tmp_path):
    for host in pair:
        hosts.limit(5_000_000, host)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--no-python"]
    doctor = [Path(sys.executable).with_name("scalegnn"), "doctor", "--timeout=600", f"--output={tmp_path}/rates.json"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": hosts.LINK, "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    jobs = [
        subprocess.Popen(
            [*hosts.on(host), *torchrun, f"--master-addr={hosts.ADDRESSES[0]}", f"--node-rank={rank}", *doctor],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, host in enumerate(pair)
    ]
    try:
        printed = jobs[0].communicate(timeout=900)[0]
        assert [job.wait(60) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
    assert "left: ranks [0, 1]" in printed and "right: ranks [2, 3]" in printed and "steps equal" in printed
    assert json.loads((tmp_path / "rates.json").read_text())["bandwidth"] < 6_000_000
    assert any((tmp_path / "kernels").rglob("*.nbi"))
