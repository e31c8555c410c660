"""The benchmarks run, and their sides agree. The graph is tiny, so the figures mean nothing."""

import json
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks import harness
from support import ROOT, simulated_ranks
from support.marks import needs_triton


@pytest.mark.long
def test_benchmarks_run_without_peers_and_say_what_they_left_out():
    names = ["step", "two_ranks", "small_graph", "loop", "time_to_accuracy"]
    command = [sys.executable, "-m", "benchmarks", *names, "--nodes", "2000", "--rounds", "1"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)

    assert process.returncode == 0, process.stderr
    for text in ("| Lightning and PyG ", "| ddp ", "| the Trainer ", "| Trainer.predict "):
        assert text in process.stdout
    for text in ("Left out: DGL", "Left out: Cora", "Left out: Time to accuracy"):
        assert text in process.stdout


@pytest.mark.long
def test_a_simulated_rank_of_a_large_world_holds_its_share_and_sends_what_the_planner_says():
    script = (
        "import json; from benchmarks import simulation as s; plan = s.plan(4_000_000, 512); "
        "counted = {case: m.value for case, m in s.measure(4_000_000, plan.shape.axes).items()}; "
        "print(json.dumps([counted, plan.bytes_sent / 1e6]))"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=300)

    assert process.returncode == 0, process.stderr
    counted, predicted = json.loads(process.stdout.splitlines()[-1])
    assert counted["rows"] == pytest.approx(1_000_000 / 512, rel=0.1)
    assert counted["MB sent"] == pytest.approx(predicted, rel=0.1)


@pytest.mark.long
@needs_triton
def test_the_gpus_benchmarks_run_on_the_simulated_device():
    """The loop by hand needs sparse tensors, and so runs on the CPU."""

    def steps():
        from benchmarks import on_gpu
        from support.simulated_device import DEVICE, SimulatedAccelerator

        data = on_gpu.generated(128, DEVICE, degree=6)
        sides = on_gpu.sides(data, SimulatedAccelerator()) | {"by hand": on_gpu.by_hand(data.clone().cpu(), False)}
        with mock.patch.multiple(on_gpu, SHARES=(1 / 4, 1), WARM=1, STEPS=1):
            on_gpu.report(sides, DEVICE)
        return list(map(on_gpu.first_losses, sides.values()))

    def sweep():
        from benchmarks import tiles

        tiles.sweep(tiles.calls(8, torch.device("sim:0"), width=8), seconds=0, calls=1)

    [(ours, *peers)] = simulated_ranks.run(1, steps, triton=False)
    assert peers == [pytest.approx(ours, rel=1e-3)] * 2
    simulated_ranks.run(1, sweep)


def test_a_gpus_table_is_printed_row_by_row_until_its_time_is_over(capsys, monkeypatch):
    clock, printed_before = [0], []
    monkeypatch.setattr(harness, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def rows():
        for number in range(9):
            printed_before.append(capsys.readouterr().out.splitlines()[-1])
            clock[0] += 4
            yield [str(number)]

    harness.print_rows(["row"], rows(), seconds=10)
    assert printed_before == ["| --- |", "| 0 |", "| 1 |"]
    assert "further rows are left out" in capsys.readouterr().out
