"""The benchmarks run, and their sides agree. The graph is tiny, so the figures mean nothing."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command_line
from benchmarks import harness, rehearsal
from support import ROOT
from support.marks import needs_triton


@pytest.mark.long
def test_benchmarks_run_without_peers_and_say_what_they_left_out():
    names = ["step", "two_ranks", "small_graph", "loop", "moving_in", "time_to_accuracy"]
    command = [sys.executable, "-m", "benchmarks", *names, "--nodes", "2000", "--rounds", "1"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)

    assert process.returncode == 0, process.stderr
    for text in ("| Lightning and PyG ", "| ddp ", "| the Trainer ", "| Trainer.predict ", "| one thread "):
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
def test_the_gpus_tables_run_on_the_simulated_device():
    """Each table also stops if its sides disagree."""
    command = [sys.executable, "-m", "benchmarks", "--device", "sim", "--threads", "1"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1500)

    assert process.returncode == 0, process.stderr
    assert process.stdout.count("\n## ") >= len(command_line.GPU_TABLES)
    for text in (
        "(target: under 1.2)",
        "| little room, pinned ",
        "| 1/1, bf16-mixed ",
        "| TransformerConv ",
        "| GAT, backward ",
    ):
        assert text in process.stdout


def test_a_failed_rehearsal_keeps_the_tables_off_the_gpu(monkeypatch):
    failed = SimpleNamespace(returncode=1, stdout="NameError: a typo")
    monkeypatch.setattr(rehearsal.subprocess, "run", lambda *_, **__: failed)
    monkeypatch.setattr(command_line.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--device", "cuda"])
    with pytest.raises(SystemExit, match=r"(?s)a typo.*--no-rehearsal"):
        command_line.main()


def test_a_table_that_might_not_fit_into_the_call_is_left_to_the_next(capsys, monkeypatch):
    clock, ran = [0], []

    def table(name):
        def run(_):
            ran.append(name.partition(".")[2])
            clock[0] += 200

        return SimpleNamespace(SECONDS=30 if "attention" in name else 200, run=run)

    monkeypatch.setattr(command_line, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(command_line, "importlib", SimpleNamespace(import_module=table))
    command_line._run_in_turn(command_line.GPU_TABLES, SimpleNamespace(device="cuda", is_rehearsal=False), 540)
    assert ran == ["neighbours_on_gpu", "on_gpu", "attention_on_gpu"]
    assert 'ARGS="shapes tiles --no-rehearsal"' in capsys.readouterr().out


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
