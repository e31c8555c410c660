"""`scalegnn doctor`: what the ranks of this job are, how fast their links are, and whether they compute correctly."""

import argparse
import json
import logging
import os
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch
import torch

from lightning_scalegnn.checking.cluster import TOLERANCE, Examination
from lightning_scalegnn.comm.mpi import process_group
from lightning_scalegnn.strategy import ScaleGNNStrategy
from lightning_scalegnn.strategy.launch.rendezvous import BACKENDS
from lightning_scalegnn.utils.units import format_seconds
from scalegnn_kernels.gpu import guard, picks


def main(args: list[str]) -> None:
    options = _parser().parse_args(args)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    hosts, per_host = _from_launcher()
    grid: Any = tuple(options.grid) if options.grid else "auto"
    timeout = timedelta(seconds=options.timeout)
    strategy = ScaleGNNStrategy(
        grid, options.data_parallel, strict=True, process_group_backend=options.backend, timeout=timeout
    )
    devices = options.devices or per_host or "auto"
    trainer = lightning.pytorch.Trainer(
        accelerator=options.accelerator,
        strategy=strategy,
        devices=devices,
        num_nodes=hosts,
        max_epochs=2,
        barebones=True,
    )
    findings: dict[str, Any] = {}
    trainer.fit(Examination(findings.update))
    if trainer.is_global_zero:
        _print(findings)
        _print_picks(strategy.root_device)
        if options.output:
            Path(options.output).write_text(json.dumps(findings["rates"], indent=1) + "\n")
            print(f"\nWrote {options.output}, for `scalegnn plan --cluster` and SCALEGNN_CLUSTER.")
    if findings["wrong"] or not findings["difference"] <= TOLERANCE:
        raise SystemExit(1)


def _parser() -> argparse.ArgumentParser:
    description = "Run it as you would run a job, under any launcher."
    parser = argparse.ArgumentParser("scalegnn doctor", description=description)
    add = parser.add_argument
    add("--devices", type=int, help="ranks on each host (default: the launcher's, or all GPUs)")
    add("--accelerator", choices=["auto", "cpu", "cuda"], default="auto")
    add("--backend", choices=BACKENDS, help="(default: by device)")
    add("--grid", type=int, nargs=3, metavar=("X", "Y", "Z"), help="(default: the planner's, for a small graph)")
    add("--data-parallel", type=int, help="replicas")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="(default: %(default)s)")
    add("--output", metavar="FILE", help="write the measured rates as JSON")
    return parser


def _from_launcher() -> tuple[int, int | None]:
    """The hosts, and the ranks on each. Lightning wants both stated for torchrun and `srun`."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_host = int(os.environ["LOCAL_WORLD_SIZE"])
        return int(os.environ["WORLD_SIZE"]) // per_host, per_host
    if "SLURM_NTASKS" in os.environ:
        hosts = int(os.environ.get("SLURM_NNODES", 1))
        return hosts, int(os.environ["SLURM_NTASKS"]) // hosts
    return 1, None


def _print(findings: dict[str, Any]) -> None:
    backend = findings["backend"].replace(process_group.NAME, "mpi")
    print(f"{len(findings['ranks'])} ranks. Back end: {backend}. Grid: {findings['grid']}.")
    for host in sorted({host for host, _ in findings["ranks"]}):
        devices = {rank: device for rank, (place, device) in enumerate(findings["ranks"]) if place == host}
        print(f"  {host}: ranks {list(devices)} on {', '.join(dict.fromkeys(devices.values()))}")
    print(f"Sums across hosts run in {'two levels' if findings['two_levels'] else 'one level'}.\n")
    print(f"{'axis':<10}{'ranks':>6}{'hosts':>6}{'latency':>12}{'Gbit/s a rank':>15}")
    for name, axis in findings["axes"].items():
        latency, rate = format_seconds(axis["latency"]), 8e-9 * axis["bandwidth"]
        print(f"{name:<10}{axis['size']:>6}{axis['hosts']:>6}{latency:>12}{rate:>15.3f}")
    verdict = f"WRONG: {'; '.join(findings['wrong'])}" if findings["wrong"] else "all values are right"
    print(f"\nCollectives: {verdict}.")
    verdict = "equal" if findings["difference"] <= TOLERANCE else "DIFFER FROM"
    print(f"Two training steps {verdict} plain PyG's: the relative difference is {findings['difference']:.1e}.")


def _print_picks(device: torch.device) -> None:
    """The forms of the kernels that earlier runs found fastest on this kind of card."""
    if device.type not in picks.CARDS:
        return
    found = picks.stored(device)
    print(f"\nKernels that this card has picked, in {picks.folder(device)}:{'' if found else ' none yet.'}")
    for pick in found:
        best = pick.seconds[pick.best]
        line = f"  {pick.operation}, {pick.kind}: {pick.best}, {format_seconds(best)}"
        if pick.best != guard.TORCH and guard.TORCH in pick.seconds:
            line += f", {pick.seconds[guard.TORCH] / best:.2f} times as fast as torch"
        print(line)
