"""The examples run as they are shipped."""

import re
import runpy
import subprocess
import sys
import warnings
from functools import partial
from unittest import mock

import lightning
import pytest

from lightning_scalegnn.strategy.launch.fabric_launchers import end_earlier_run
from lightning_scalegnn.tensor.fallback import GatherWarning
from support import ROOT, ranks, simulated_ranks
from support.marks import long

EXAMPLES = ROOT / "examples"
SCRIPTS = ["masks.py", "index_lists.py", "neighbor_loader.py"]
# Chance is 0.125, and the features alone give about 0.4.
USES_THE_GRAPH = 0.6


@pytest.mark.parametrize(("script", "epochs"), list(zip(SCRIPTS, (4, 30, 10), strict=True)))
def test_example_learns_from_the_graph_without_gathering(script, epochs):
    def run():
        main = runpy.run_path(str(EXAMPLES / script))["main"]
        with warnings.catch_warnings(action="error", category=GatherWarning):
            return main(["--devices", "2", "--epochs", str(epochs)])["test_acc"]

    first, second = ranks.run(2, run)
    assert first == second
    assert first > USES_THE_GRAPH


def test_a_link_predictor_in_time_beats_the_most_popular_items_on_two_replicas():
    def run():
        with warnings.catch_warnings(action="error", category=GatherWarning):
            return runpy.run_path(str(EXAMPLES / "links_in_time.py"))["main"](["--epochs", "3"])

    first, second = ranks.run(2, run)
    assert first == second and first["test_auroc"] > max(0.8, first["most_popular"])


@pytest.mark.parametrize(
    ("script", "epochs", "least"), [("loop_nodes.py", 10, USES_THE_GRAPH), ("loop_links.py", 2, 0.75)]
)
def test_a_plain_loop_learns_from_the_graph_without_gathering(script, epochs, least):
    def run():
        with warnings.catch_warnings(action="error", category=GatherWarning):
            score = runpy.run_path(str(EXAMPLES / script))["main"](["--epochs", str(epochs)])
        end_earlier_run()  # as the end of the script would
        return score

    first, second = ranks.run(2, run)
    assert first == second > least


def test_a_mesh_model_learns_a_wave_without_gathering():
    def run():
        with warnings.catch_warnings(action="error", category=GatherWarning):
            return runpy.run_path(str(EXAMPLES / "waves.py"))["main"](["--side", "46", "--steps", "30"])

    first, second = ranks.run(2, run)
    assert first == second and first["test_error"] < first["no_change"] / 10


def crystal_errors(*arguments):
    def run():
        with warnings.catch_warnings(action="error", category=GatherWarning):
            return runpy.run_path(str(EXAMPLES / "crystal.py"))["main"](["--sides", "14", "13", "12", *arguments])

    return run


@pytest.mark.parametrize("run", [(2, []), *long((4, []), (1, ["--memory-budget", "4MB"]))])
def test_a_crystal_gets_the_energies_and_forces_of_plain_lightning(run):
    devices, options = run
    [expected] = ranks.run(1, crystal_errors("--steps", "3", "--plain"))
    for errors in ranks.run(devices, crystal_errors("--steps", "3", "--devices", str(devices), *options)):
        assert errors == pytest.approx(expected, rel=1e-3)


@pytest.mark.long
def test_a_crystal_trains_on_the_simulated_device():
    arguments = "--steps", "2"

    def on_device():
        from support.simulated_device import SimulatedAccelerator

        with mock.patch("lightning.Trainer", partial(lightning.Trainer, accelerator=SimulatedAccelerator())):
            return crystal_errors(*arguments, "--devices", "2")()

    [expected] = ranks.run(1, crystal_errors(*arguments, "--plain"))
    assert simulated_ranks.run(2, on_device, triton=False)[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.long
def test_a_potential_learns_the_forces_of_a_crystal():
    errors, _ = ranks.run(2, crystal_errors("--devices", "2"))
    assert errors["force_error"] < errors["no_forces"] / 10


@pytest.mark.long
@pytest.mark.parametrize("script", [*SCRIPTS, "loop_nodes.py"])
def test_example_starts_its_own_ranks(script, tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / script], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"test_acc\W+([\d.]+)", done.stdout)[-1]) > USES_THE_GRAPH
