"""What the command line of release 0.2.0 stored still names its model.

Each folder holds the checkpoint, the config and the log of two epochs of `scalegnn fit` on `graphs.directed()`.
"""

import pytest
import torch

from lightning_scalegnn import models
from support import DATA, graphs
from support.commands import logged, save, scalegnn

RELEASE = DATA / "release_0.2.0"
CLASSES = {"link_sage": models.LinkSAGE, "metapath2vec": models.MetaPath2Vec, "classifier": models.NodeClassifier}


@pytest.mark.parametrize("name", CLASSES)
def test_load_from_checkpoint_gives_the_stored_model(name):
    path = RELEASE / name / "last.ckpt"
    module = CLASSES[name].load_from_checkpoint(path)
    assert type(module) is CLASSES[name]
    torch.testing.assert_close(module.state_dict(), torch.load(path)["state_dict"], rtol=0, atol=0)


def three_epochs(folder, name, options=""):
    """The losses by step, and the folder of the run's files."""
    folder.mkdir()
    save(folder / "graph.npz", graphs.directed())
    scalegnn(folder, f"fit --config {RELEASE / name / 'config.yaml'} --trainer.max_epochs 3 {options}")
    [log] = folder.rglob("metrics.csv")
    return logged(log, "train_loss"), log.parent


@pytest.mark.parametrize(
    "name", ["link_sage", *(pytest.param(name, marks=pytest.mark.long) for name in ("metapath2vec", "classifier"))]
)
def test_the_command_line_repeats_and_resumes_the_run_under_the_public_path(name, tmp_path):
    unbroken, first_folder = three_epochs(tmp_path / "anew", name)
    resumed, second_folder = three_epochs(tmp_path / "resumed", name, f"--ckpt_path {RELEASE / name / 'last.ckpt'}")
    stored = logged(RELEASE / name / "metrics.csv", "train_loss")
    assert resumed and unbroken == pytest.approx(stored | resumed, rel=1e-4)

    public = f"lightning_scalegnn.models.{CLASSES[name].__name__}"
    for folder in (first_folder, second_folder):
        assert f"class_path: {public}\n" in (folder / "config.yaml").read_text()
        [checkpoint] = folder.rglob("*.ckpt")
        if name != "classifier":  # The default model's checkpoint names no class.
            assert torch.load(checkpoint)["hyper_parameters"]["_class_path"] == public
