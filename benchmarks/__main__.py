"""The command line."""

import argparse
import importlib
from pathlib import Path

from benchmarks.harness import Options, count_cores, describe_machine

BENCHMARKS = ["product", "sample"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Compare this project with its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--dgl-python", metavar="PATH", help="an interpreter with DGL")
    parser.add_argument("--sparse-python", metavar="PATH", help="an interpreter with torch_sparse and PyG")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds tolokers/tolokers.npz and Planetoid/")
    parser.add_argument("--threads", type=int, default=count_cores(), help="for every side (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="fresh processes for each side (default: %(default)s)")
    parser.add_argument("--nodes", type=int, default=245_000, help="of the synthetic graph (default: %(default)s)")
    arguments = vars(parser.parse_args())
    names = [name.lower() for name in arguments.pop("names")] or BENCHMARKS
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")

    options = Options(**arguments)
    print(f"{describe_machine()}; {options.threads} threads; medians of {options.rounds} processes for each side")
    for name in names:
        importlib.import_module(f"benchmarks.{name}").run(options)


if __name__ == "__main__":
    main()
