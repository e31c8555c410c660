"""The benchmarks run, and their sides agree. The graph is tiny, so the figures mean nothing."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_benchmarks_run_without_peers_and_say_what_they_left_out():
    names = ["step", "two_ranks", "small_graph", "time_to_accuracy"]
    command = [sys.executable, "-m", "benchmarks", *names, "--nodes", "2000", "--rounds", "1"]
    process = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=600)

    assert process.returncode == 0, process.stderr
    for text in ("| Lightning and PyG ", "| ddp ", "Left out: DGL", "Left out: Cora", "Left out: Time to accuracy"):
        assert text in process.stdout
