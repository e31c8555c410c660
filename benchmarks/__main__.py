"""The command line."""

import argparse
import importlib
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks import rehearsal
from benchmarks.harness import Options, count_cores, describe_machine

BENCHMARKS = [
    "step",
    "product",
    "sample",
    "fused_pass",
    "share",
    "two_ranks",
    "slow_link",
    "small_graph",
    "host",
    "neighbours",
    "loop",
    "startup",
    "moving_in",
    "accuracy",
    "time_to_accuracy",
    "train_fraction",
    "ten_times",
    "tables",
    "planner",
    "simulation",
    "attention",
    "messages",
    "mesh",
    "transformer",
    "offload",
    "table",
    "walks",
    "recommend",
    "cluster",
]
# They run in this process, print each row as it is measured, and can be rehearsed. The first matters most.
GPU_TABLES = ["neighbours_on_gpu", "on_gpu", "attention_on_gpu", "shapes", "tiles"]
ON_GPU = [*GPU_TABLES, "product", "fused_pass", "attention", "step", "offload", "moving_in"]
CHOICES = {"cpu": BENCHMARKS, "cuda": ON_GPU, "sim": GPU_TABLES}
CALL_SECONDS = 540  # so that a call fits into a job of ten minutes
AROUND_A_TABLE = 100  # seconds, for its start and its last row
GRAPHS = ["synthetic", "wordnet", "few_labels", "amazon_computers", "tolokers"]


def main() -> None:
    start = time.monotonic()
    parser = _parser()
    arguments = vars(parser.parse_args())
    choices = CHOICES[arguments["device"]]
    names = [name.lower() for name in arguments.pop("names")]
    names = names or (BENCHMARKS if arguments["device"] == "cpu" else GPU_TABLES)
    rehearses = not arguments.pop("no_rehearsal")
    options = Options(**arguments)
    if unknown := [name for name in names if name not in choices]:
        parser.error(f"no {options.device} benchmark is named {', '.join(unknown)}; choose from {', '.join(choices)}")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that ranks and links are removed
    if options.device == "cuda" and rehearses:
        rehearsal.run_apart([name for name in names if name in GPU_TABLES])
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU on this machine, so no benchmark was run.")

    torch.set_num_threads(options.threads)
    if options.is_rehearsal:
        rehearsal.install_device()
        print("This is a rehearsal on the simulated device. Its figures mean nothing.")
    else:
        machine = describe_machine() + (f", {torch.cuda.get_device_name()}" if options.device == "cuda" else "")
        print(f"{machine}; {options.threads} threads; medians of {options.rounds} processes for each side")
        print(f"The synthetic graph has {options.nodes:,} nodes.")
    _run_in_turn(names, options, start + CALL_SECONDS)


def _run_in_turn(names: list[str], options: Options, deadline: float) -> None:
    """On a GPU, a table that might pass the deadline is left to another call."""
    left = []
    for name in names:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        has_a_limit = options.device == "cuda" and name in GPU_TABLES and name != names[0]
        if has_a_limit and time.monotonic() + benchmark.SECONDS + AROUND_A_TABLE > deadline:
            left.append(name)
            continue
        with rehearsal.quickened(name) if options.is_rehearsal else nullcontext():
            benchmark.run(options)
    if left:
        print(f'\nThis call has no time for the rest. Run: make bench-gpu ARGS="{" ".join(left)} --no-rehearsal"')


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Compare this project with its peers.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    add("--dgl-python", metavar="PATH", help="an interpreter with DGL")
    add("--sparse-python", metavar="PATH", help="an interpreter with PyG, torch_sparse and pyg-lib")
    add("--data", type=Path, metavar="FOLDER", help="holds real graphs, as NAME/NAME.npz and Planetoid/")
    add(
        "--device",
        choices=list(CHOICES),
        default="cpu",
        help=f"cuda has {', '.join(ON_GPU)}; sim rehearses the first {len(GPU_TABLES)}, which are the default there",
    )
    add("--no-rehearsal", action="store_true", help="on cuda, do not run the tables on the simulated device first")
    add("--other-tree", type=Path, metavar="FOLDER", help="for moving_in: another checkout to compare with")
    add("--threads", type=int, default=count_cores(), help="for every side (default: %(default)s)")
    add("--rounds", type=int, default=3, help="fresh processes, or seeds, for each side (default: %(default)s)")
    add("--nodes", type=int, default=245_000, help="of the synthetic graph (default: %(default)s)")
    add = parser.add_argument_group("time_to_accuracy").add_argument
    add("--graphs", nargs="+", choices=GRAPHS, default=GRAPHS[:3], help="(default: the first three)")
    add("--cap", type=float, default=600, metavar="SECONDS", help="of training in one run (default: %(default)s)")
    add("--curves", type=Path, metavar="PATH", help="a JSON file for the curves; those of other graphs in it are kept")
    add(
        "--keep-search", action="store_true", help="take each target and best setting from --curves, and only time them"
    )
    add("--plot", type=Path, metavar="PATH", help="a PNG or SVG file for their plot; needs the extra `bench`")
    parser.add_argument("--scaling-plot", type=Path, metavar="PATH", help="a PNG or SVG file for the simulation's plot")
    return parser


if __name__ == "__main__":
    main()
