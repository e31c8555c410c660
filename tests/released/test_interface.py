"""What was written against release 0.1.0, or stored by its command line, still works.

`signature` and `flags`, run on that release, gave the stored interface. The checkpoint and `config.yaml` are from
`scalegnn fit` on `graphs.directed()`, and `metrics.csv` is the log of that run, which went on past the checkpoint.
`objects.pt` holds a `Walks` and the first batch of that graph, as the release saved them.
"""

import argparse
import inspect
import json
import pkgutil
import shutil

import pytest
import torch

from lightning_scalegnn import ScaleGNNDataModule, Walks
from lightning_scalegnn.cli import main
from lightning_scalegnn.models import NodeClassifier
from support import DATA, graphs
from support.commands import in_fork, logged, save, scalegnn

RELEASE = DATA / "release_0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
CHECKPOINT = RELEASE / "step=4.ckpt"  # in the middle of the second epoch


def signature(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"lightning_scalegnn.{name}")).parameters.values()
    return {
        p.name: {"kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)} for p in parameters
    }


def flags(command, folder):
    """Each flag of a command, with its choices."""

    def print_flags(parser, *_):
        actions = parser._option_string_actions
        print(json.dumps({flag: list(map(str, action.choices or ())) for flag, action in actions.items()}))

    def ask():
        argparse.ArgumentParser.print_help = print_flags
        main([command, "--help"])

    return json.loads(in_fork(folder, ask).out)


def by_position(parameters):
    return [name for name, about in parameters.items() if about["kind"] == "POSITIONAL_OR_KEYWORD"]


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_every_argument_is_still_taken(name):
    released, current = INTERFACE["signatures"][name], signature(name)
    assert {key: current[key]["default"] for key in released} == {key: a["default"] for key, a in released.items()}
    assert by_position(current)[: len(by_position(released))] == by_position(released)
    assert [key for key, about in current.items() if key not in released and about["default"] is None] == []


@pytest.mark.parametrize("name", INTERFACE["attributes"])
def test_every_attribute_is_still_there(name):
    assert pkgutil.resolve_name(f"lightning_scalegnn.{name}") is not None


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_flag_is_still_taken(command, tmp_path):
    current = flags(command, tmp_path)
    for flag, choices in INTERFACE["flags"][command].items():
        assert flag in current
        assert set(choices) <= set(current[flag] or choices), flag


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "graph.npz", graphs.directed())
    shutil.copy(RELEASE / "config.yaml", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("resume", "first"), [("", 0), (f"--ckpt_path {CHECKPOINT}", 4)], ids=["anew", "resumed"])
def test_the_released_config_repeats_its_run(folder, resume, first):
    scalegnn(folder, f"fit --config config.yaml {resume}")
    [log] = folder.rglob("metrics.csv")
    for column in ("train_loss", "val_loss"):
        expected = {step: value for step, value in logged(RELEASE / "metrics.csv", column).items() if step >= first}
        assert expected and logged(log, column) == pytest.approx(expected, rel=1e-4)


def test_the_released_checkpoint_brings_its_model(folder):
    assert NodeClassifier.load_from_checkpoint(CHECKPOINT).hparams["hidden_channels"] == 8
    done = scalegnn(folder, f"test --data.data graph.npz --ckpt_path {CHECKPOINT} --trainer.accelerator cpu")
    assert INTERFACE["test_loss"] in done.out


def test_walks_and_batches_that_the_release_saved_still_load():
    """`save_hyperparameters` puts such objects into a checkpoint, under the names of their modules."""
    saved = torch.load(RELEASE / "objects.pt", weights_only=False)
    batch = next(iter(ScaleGNNDataModule(graphs.directed(), batch_size=10).train_dataloader()))
    assert saved["walks"] == Walks(["buys", "rev_buys"], walk_length=4, context_size=3)
    torch.testing.assert_close(saved["batch"].to_dict(), batch.to_dict())
    assert Walks.__module__ == "lightning_scalegnn.graph.walks"  # by which `safe_globals([Walks])` allows it
