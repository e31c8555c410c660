"""The `scalegnn` command."""

import re
import subprocess
import sys
import zipfile
from datetime import timedelta

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.datasets import synthetic
from lightning_scalegnn.models import NodeClassifier
from support import ROOT, graphs
from support.commands import in_fork, save, scalegnn

ONE = "--trainer.accelerator cpu --trainer.max_epochs 1"
FORKED = f"{ONE} --trainer.devices 2 --trainer.strategy.start_method fork"
OWN_MODULE = """
import {package} as L
import torch

class Own(L.LightningModule):
    def __init__(self, in_channels: int | None = None, out_channels: int | None = None, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.linear = torch.nn.Linear(in_channels, out_channels)

    def training_step(self, batch, _):
        return {loss}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)
"""
LOSS = "torch.nn.functional.cross_entropy(self.linear(batch.x), batch.y)"


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "graph.npz", graphs.directed())
    return tmp_path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    save(folder / "graph.npz", graphs.directed())
    model = "--model.architecture sage --model.hidden_channels 8"
    strategy = "--trainer.strategy=scalegnn --trainer.strategy.grid [1,1,2] --trainer.strategy.timeout 0:04:00"
    scalegnn(folder, f"fit --data.data graph.npz --data.batch_size 40 {model} {strategy} {FORKED}")
    (checkpoint,) = folder.rglob("*.ckpt")
    return folder, checkpoint


def plain_probabilities(checkpoint):
    module, data = NodeClassifier.load_from_checkpoint(checkpoint, weights_only=True).eval(), graphs.directed()
    return module(data.x, data.edge_index).softmax(-1).detach()


def test_fit_takes_the_sizes_from_the_graph_and_saves_its_options(trained):
    folder, checkpoint = trained
    options = torch.load(checkpoint, weights_only=True)["hyper_parameters"]
    assert (options["in_channels"], options["out_channels"]) == (graphs.FEATURES, graphs.CLASSES)
    config = yaml.safe_load(next(folder.rglob("config.yaml")).read_text())
    strategy = config["trainer"]["strategy"]["init_args"]
    assert (strategy["grid"], strategy["timeout"]) == ([1, 1, 2], 240)


def test_forked_ranks_write_the_checkpoints_predictions(trained):
    folder, checkpoint = trained
    scalegnn(folder, f"predict --data.data graph.npz --ckpt_path {checkpoint} --output out {FORKED}")
    table = pq.read_table(folder / "out").sort_by("id")
    assert len(list((folder / "out").iterdir())) == 2
    assert_close(torch.tensor(table["prediction"].to_pylist()), plain_probabilities(checkpoint))


@pytest.mark.parametrize(("command", "split"), [("validate", "val"), ("test", "test")])
def test_a_checkpoint_is_scored_with_the_config_that_fit_saved(trained, command, split):
    (folder, checkpoint), data = trained, graphs.directed()
    config = checkpoint.parents[1] / "config.yaml"
    one_rank = "--trainer.devices 1 --trainer.strategy.grid auto"
    done = scalegnn(folder, f"{command} --config {config} --ckpt_path {checkpoint} {one_rank}")
    expected = (plain_probabilities(checkpoint).argmax(1) == data.y)[data[f"{split}_mask"]].float().mean()
    assert float(re.findall(rf"{split}_acc[ │]+([\d.]+)", done.out)[-1]) == pytest.approx(float(expected))


@pytest.mark.parametrize("name", ["whole_graph.yaml", "sampled.yaml", "graph_transformer.yaml"])
def test_the_example_configs_train(folder, name):
    smaller = f"{ONE} --trainer.devices 1 --trainer.strategy.grid auto"
    scalegnn(folder, f"fit --config {ROOT / 'examples' / name} --data.data graph.npz {smaller}")
    options = torch.load(next(folder.rglob("*.ckpt")), weights_only=True)["hyper_parameters"]
    assert options.items() >= yaml.safe_load((ROOT / "examples" / name).read_text())["model"].items()


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_the_users_own_model_can_be_named(folder, package):
    (folder / "own.py").write_text(OWN_MODULE.format(package=package, loss=LOSS))
    scalegnn(folder, f"fit --data.data graph.npz --model own.Own --model.lr 0.5 {ONE}")
    checkpoint = torch.load(next(folder.rglob("*.ckpt")), weights_only=True)
    assert checkpoint["state_dict"]["linear.weight"].shape == (graphs.CLASSES, graphs.FEATURES)
    assert checkpoint["hyper_parameters"]["lr"] == 0.5


def test_a_bug_in_the_users_model_keeps_its_traceback(folder):
    (folder / "own.py").write_text(OWN_MODULE.format(package="lightning", loss="int('x')"))
    assert 'own.py", line' in scalegnn(folder, f"fit --data.data graph.npz --model own.Own {ONE}", code=1).err


@pytest.mark.parametrize(
    ("strategy", "grid", "timeout"),
    [
        ("scalegnn", None, timedelta(minutes=30)),
        (
            "lightning_scalegnn.ScaleGNNStrategy --trainer.strategy.grid=[1,1,1] --trainer.strategy.timeout=0:05:00",
            (1, 1, 1),
            timedelta(minutes=5),
        ),
    ],
)
def test_the_users_own_lightning_cli_takes_the_strategy_and_the_datamodule(folder, strategy, grid, timeout):
    def run():
        sizes = f"--model.in_channels {graphs.FEATURES} --model.out_channels {graphs.CLASSES}"
        line = f"--trainer.strategy={strategy} --data.data graph.npz {sizes} {ONE}"
        cli = LightningCLI(NodeClassifier, ScaleGNNDataModule, args=line.split(), run=False)
        assert isinstance(cli.trainer.strategy, ScaleGNNStrategy)
        assert (cli.trainer.strategy.grid, cli.trainer.strategy._connection.timeout) == (grid, timeout)
        cli.trainer.fit(cli.model, datamodule=cli.datamodule)

    done = in_fork(folder, run)
    assert done.code == 0, done.err


@pytest.mark.parametrize(
    ("line", "changes", "message"),
    [
        ("train", {}, "no command 'train'"),
        ("fit", {}, "Pass `--data.data`"),
        ("fit --trainer.strategy.grid [2,2]", {}, "`--trainer.strategy.grid` is [2, 2]"),
        ("fit --data.data graph.npz --model nowhere.Own", {}, "No module named 'nowhere'"),
        ("fit --data.data missing.npz", {}, "no file at missing.npz"),
        ("fit --data.data graph.npz --colour red", {}, "--colour"),
        ("fit --data.data graph.npz --model.architecture gin", {}, "`--model.architecture`: Expected"),
        (f"fit --data.data graph.npz {FORKED} --trainer.strategy.grid [2,2,2]", {}, "does not match the job's 2"),
        (f"fit --data.data graph.npz {FORKED}", {"edge_index": np.array([[0], [99]])}, "node id 99"),
        ("fit --data.data graph.npz", {"train_mask": None}, "`train_mask`"),
        ("fit --data.data graph.npz", {"y": np.full(67, -1)}, "the label -1"),
        ("test --data.data graph.npz --ckpt_path missing.ckpt", {}, "no checkpoint at missing.ckpt"),
        ("test --data.data graph.npz --ckpt_path graph.npz", {}, "cannot be read as a checkpoint"),
        ("predict --data.data graph.npz --output graph.npz", {}, "other than predictions"),
        ("demo --data graph.npz", {"x": None}, "no `x`"),
        ("demo --devices 0", {}, "1 or more"),
        ("fit --data.data graph.npz", {"y": np.full(67, 10**12)}, "the label 1000000000000, but classes"),
        ("demo --data graph.npz", {"y": np.full(67, 10**12)}, "the label 1000000000000, but classes"),
        ("plan graph.npz", {"y": np.full(67, 10**12)}, "the label 1000000000000, but classes"),
        ("fit --data.data graph.npz --model.architecture gat --model.heads 7", {}, "error: `hidden_channels` is 256"),
        ("fit --data.data graph.npz --trainer.strategy.grid [0,1,1]", {}, "error: Grid axis 'x' has size 0"),
    ],
)
def test_a_mistake_gives_one_message(folder, line, changes, message):
    save(folder / "graph.npz", graphs.directed(), **changes)
    done = scalegnn(folder, line, code=2)
    assert done.err.count("scalegnn: error:") == 1 and message in done.err and "Traceback" not in done.err
    assert "Union subtypes" not in done.err and "Namespace(" not in done.err


def test_an_error_in_the_users_own_constructor_keeps_its_traceback(folder):
    (folder / "faulty.py").write_text(
        "import lightning\nclass Own(lightning.LightningModule):\n    def __init__(self):\n        {}['key']\n"
    )
    done = scalegnn(folder, "fit --data.data graph.npz --model faulty.Own", code=1)
    assert 'faulty.py", line 4' in done.err and "KeyError" in done.err and "Union subtypes" not in done.err


def test_a_checkpoint_for_another_graph_is_refused(folder, trained):
    save(folder / "graph.npz", graphs.directed(), x=np.ones((67, 3)))
    done = scalegnn(folder, f"test --data.data graph.npz --ckpt_path {trained[1]}", code=2)
    assert f"has 3 features, but the model takes {graphs.FEATURES}" in done.err


@pytest.mark.parametrize(
    ("factor", "code", "verdict"),
    [("self.trainer.world_size", 0, "PASSED"), ("self.trainer.strategy.world_size", 1, "FAILED")],
)
def test_check_exits_with_its_verdict(folder, factor, code, verdict):
    (folder / "own.py").write_text(OWN_MODULE.format(package="lightning", loss=f"{LOSS} * {factor}"))
    done = scalegnn(folder, "check --data.data graph.npz --model own.Own --grid [1,2,1] --steps 1", code)
    assert "Grid (1, 2, 1)" in done.out and verdict in done.out


def assert_demo(out, num_ranks):
    rows = re.search(r"first batch, of ([\d,]+) nodes", out)[1]
    shares = [int(share.replace(",", "")) for share in re.findall(r"\d\) +([\d,]+) \(\d+%\) +[\d,]+ \(", out)]
    assert len(shares) == num_ranks and sum(shares) == int(rows.replace(",", ""))
    with_graph, without = map(float, re.search(r"Test accuracy: ([\d.]+)% .*, ([\d.]+)%", out).groups())
    assert with_graph > without + 20


def test_the_demo_shows_the_shares_and_the_gain_and_leaves_no_file(tmp_path):
    save(tmp_path / "graph.npz", synthetic(1000))
    done = scalegnn(tmp_path, "demo --data graph.npz --devices 2")
    assert_demo(done.out, 2)
    assert "100%" in done.err and "synthetic" not in done.out
    assert [path.name for path in tmp_path.iterdir()] == ["graph.npz"]


def in_new_process(folder, line):
    command = [sys.executable, "-m", "lightning_scalegnn", *line.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.long
def test_the_demo_runs_a_synthetic_graph_on_four_ranks(tmp_path):
    done = in_new_process(tmp_path, "demo")
    assert done.returncode == 0 and "synthetic" in done.stdout, done.stderr
    assert_demo(done.stdout, 4)


@pytest.mark.long
def test_a_mistake_that_every_rank_meets_is_told_once(folder):
    refused = "--model.architecture gcn --model.dropout 0 --data.batch_size 40 --data.rescale true"
    done = in_new_process(
        folder, f"fit --data.data graph.npz {refused} {ONE} --trainer.devices 2 --trainer.strategy ddp"
    )
    assert done.returncode != 0 and done.stderr.count("scalegnn: error:") == 1 and "Traceback" not in done.stderr


@pytest.mark.long
def test_the_wheel_holds_both_packages_and_the_command(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, timeout=600)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        scripts = wheel.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    packages = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"lightning_scalegnn", "scalegnn_kernels"}
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    assert "scalegnn = lightning_scalegnn.cli:main" in scripts
