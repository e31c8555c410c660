"""The `scalegnn` command."""

import io
import os
import sys
from collections.abc import Sequence

from lightning_scalegnn.cli import commands, convert, demo, doctor, export, info, plan
from lightning_scalegnn.cli.mistakes import Mistake, told_once

_USAGE = """\
usage: scalegnn COMMAND [options]

  demo      Train on four local ranks, and show what each one holds.
  fit       Train a model on a graph: scalegnn fit --data.data graph.npz
  validate  Score a checkpoint on the validation nodes.
  test      Score a checkpoint on the test nodes.
  predict   Write each node's prediction as Parquet.
  check     Compare a few steps on a grid with plain PyG.
  convert   Turn tables, an OGB folder or a saved graph into a store.
  info      Describe or verify a store.
  doctor    Under any launcher: show the ranks, time their links and check their results.
  export    Write a sharded checkpoint as one plain file.
  plan      Predict a step's time and memory on each grid.

`scalegnn COMMAND --help` lists a command's options."""

_COMMANDS = {
    "demo": demo.main,
    "check": commands.check,
    "convert": convert.main,
    "info": info.main,
    "plan": plan.main,
    "export": export.main,
    "doctor": doctor.main,
}


def main(args: Sequence[str] | None = None) -> None:
    """Run a command, by default that of `sys.argv`. A failure raises `SystemExit`."""
    command, *options = (sys.argv[1:] if args is None else args) or ["--help"]
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that `--model my_file.MyModule` is found, as under `python -m`
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names may have characters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    with told_once():
        if command in ("-h", "--help"):
            print(_USAGE)
        elif command in _COMMANDS:
            _COMMANDS[command](options)
        elif command in commands.STAGES:
            commands.run(command, options)
        else:
            raise Mistake(f"There is no command {command!r}.\n{_USAGE}")
