"""Runs the `scalegnn` command in a fork of this process, so that no test waits for imports."""

import csv
import multiprocessing
import os
import sys
import tempfile
import traceback
from typing import NamedTuple

import numpy as np
import torch

from lightning_scalegnn.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


def in_fork(folder, function):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:

        def child():
            torch.cuda._is_in_bad_fork = bool  # An earlier test may have looked for a GPU; a command starts afresh.
            torch.set_num_threads(1)
            os.environ["OMP_NUM_THREADS"] = "1"
            os.chdir(folder)
            sys.stdout, sys.stderr, sys.argv = out, err, ["scalegnn"]
            try:
                function()
            except Exception:
                traceback.print_exc()
                sys.exit(1)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(240)
        process.kill()
        out.seek(0), err.seek(0)
        return Done(process.exitcode, out.read(), err.read())


def scalegnn(folder, line, code=0):
    done = in_fork(folder, lambda: main(line.split()))
    assert done.code == code, done.out + done.err
    return done


def save(path, data, **changes):
    arrays = {name: value.numpy() for name, value in data} | changes
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def logged(path, column):
    """A column of a `metrics.csv`, by step."""
    with path.open() as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row.get(column)}
