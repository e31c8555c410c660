"""Runs the `scripts` in processes of its own."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import hosts
from support import ranks

SCRIPTS = Path(__file__).parent / "scripts"
SCRIPT = SCRIPTS / "train.py"
SECONDS = 180  # Against a hang, not a measure: a busy machine takes a minute to start a job.


class Job:
    def __init__(self, folder):
        self.folder, self._processes = folder, []

    def start(self, *arguments, script=SCRIPT, before=(), launcher=(), **environment):
        """A new interpreter, as from a shell."""
        with self._log().open("w") as log:
            command = [*before, sys.executable, *launcher, script, self.folder, *arguments]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=_clean(os.environ) | environment)
        self._processes.append(process)
        return self

    def start_warm(self, *arguments, script=SCRIPT, host=None, **environment):
        """The same from a process that has done the imports, which saves seconds."""
        arguments = ([str(script), str(self.folder), *arguments], environment, self._log(), host)
        process = multiprocessing.get_context("forkserver").Process(target=_run_script, args=arguments)
        process.start()
        self._processes.append(process)
        return self

    def start_as_slurm(self, *arguments, is_warm=True, **options):
        shared = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "tests", "SLURM_NODEID": "0"}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ranks.free_port())}
        for rank in "01":
            (self.start_warm if is_warm else self.start)(
                *arguments, **shared, **options, SLURM_PROCID=rank, SLURM_LOCALID=rank
            )
        return self

    def exit_code(self, index=0):
        self._wait(lambda: self._poll(index) is not None)
        return self._poll(index)

    def assert_no_process_is_left(self, among=1):
        self._wait(lambda: len(list(self.folder.glob("*.pid"))) >= among and not self._living())

    def wait_for(self, name):
        self._wait((self.folder / name).exists)

    def output(self):
        return "".join(log.read_text() for log in sorted(self.folder.glob("*.log")))

    def result(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def end(self):
        for process in (*self._processes, *self._living()):
            with suppress(psutil.Error):
                process.kill()

    def _log(self):
        return self.folder / f"{len(self._processes)}.log"

    def _poll(self, index):
        process = self._processes[index]
        return process.poll() if isinstance(process, subprocess.Popen) else process.exitcode

    def _living(self):
        living = []
        for file in self.folder.glob("*.pid"):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(file.stem))
                # A process that is younger than the file only has the id of one of ours.
                if process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= file.stat().st_mtime + 2:
                    living.append(process)
        return living

    def _wait(self, is_done):
        deadline = time.monotonic() + SECONDS
        while not is_done():
            assert time.monotonic() < deadline, f"The job hangs.\n{self.output()}"
            time.sleep(0.05)


def _clean(environment):
    return {name: value for name, value in environment.items() if name not in ("OMP_NUM_THREADS", "PL_GLOBAL_SEED")}


def _run_script(arguments, environment, log, host):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    environment = _clean(os.environ) | environment
    os.environ.clear()
    os.environ.update(environment)
    if host:
        hosts.enter(host)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
