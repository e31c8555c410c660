"""The command line."""

import argparse
import importlib
import signal
import sys
from pathlib import Path

import torch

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
ON_GPU = ["on_gpu", "tiles", "product", "fused_pass", "attention", "step", "offload"]
GRAPHS = ["synthetic", "wordnet", "few_labels", "amazon_computers", "tolokers"]


def main() -> None:
    parser = _parser()
    arguments = vars(parser.parse_args())
    choices = BENCHMARKS if arguments["device"] == "cpu" else ON_GPU
    names = [name.lower() for name in arguments.pop("names")] or choices
    options = Options(**arguments)
    if unknown := [name for name in names if name not in choices]:
        parser.error(f"no {options.device} benchmark is named {', '.join(unknown)}; choose from {', '.join(choices)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU on this machine, so no benchmark was run.")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that ranks and links are removed
    torch.set_num_threads(options.threads)
    machine = describe_machine() + (f", {torch.cuda.get_device_name()}" if options.device == "cuda" else "")
    print(f"{machine}; {options.threads} threads; medians of {options.rounds} processes for each side")
    print(f"The synthetic graph has {options.nodes:,} nodes.")
    for name in names:
        importlib.import_module(f"benchmarks.{name}").run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Compare this project with its peers.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    add("--dgl-python", metavar="PATH", help="an interpreter with DGL")
    add("--sparse-python", metavar="PATH", help="an interpreter with PyG, torch_sparse and pyg-lib")
    add("--data", type=Path, metavar="FOLDER", help="holds real graphs, as NAME/NAME.npz and Planetoid/")
    add("--device", choices=["cpu", "cuda"], default="cpu", help=f"cuda runs {', '.join(ON_GPU)}")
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
