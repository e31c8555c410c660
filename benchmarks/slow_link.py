"""Slow link: Step on two ranks in network namespaces, whose link takes as long for a step as its computing does."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import graphs, step
from benchmarks.harness import Options, Side, run_side
from benchmarks.measure import Measurement, now
from benchmarks.ranks import LINK

SENT = "MB sent"
TOLERANCE = 2e-2  # bf16 keeps 8 bits


def run(options: Options) -> None:
    on_link(options, _compare)


def on_link(options: Options, compare: Callable[..., None], **work: Any) -> None:
    """Call `compare` with two namespaces, and the bytes a second at which a step's traffic equals its computing."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        print("\nLeft out: Slow link, which needs root, and `ip` and `tc` from iproute2.")
        return
    with ExitStack() as stack:
        try:
            namespaces = stack.enter_context(_joined_namespaces())
        except subprocess.CalledProcessError as error:
            print(f"\nLeft out: Slow link, as `{' '.join(error.cmd)}` failed: {error.stderr.strip()}")
            return
        paths = {"path": graphs.synthetic(options.nodes), "tiny": graphs.tiny()}
        trial, _ = run_side(_side(namespaces, None, overlap=False), options, **paths | work, device="cpu")
        compare(namespaces, round(1e9 * trial[SENT].value / trial[step.TIME].value), options, **work)


def measure(
    path: str,
    tiny: str,
    device: str,
    strategy: dict[str, Any],
    rate: int | None,
    share: float = step.SHARE,
    model: str = "gcn",
) -> dict[str, Measurement]:
    """One rank, which limits what it sends to `rate` bytes a second."""
    _call(f"tc qdisc replace dev {LINK} root pfifo limit 100000")
    check = step.first_losses(step.with_scalegnn(tiny, 1, device, strategy, model))
    if rate:
        _call(f"tc qdisc replace dev {LINK} root {_limit(rate)}")
    train = step.with_scalegnn(path, share, device, strategy, model)
    seconds, sent = step.per_step(train, read=lambda: np.array([now(), _bytes_sent()]))
    return {step.TIME: Measurement(1000 * seconds, check), SENT: Measurement(sent / 1e6)}


def _side(namespaces: list[str], rate: int | None, **strategy: Any) -> Side:
    name = ", ".join(["slow" if rate else "unthrottled", *(f"{key}={value}" for key, value in strategy.items())])
    return Side(name, measure, {"strategy": strategy, "rate": rate}, ranks=2, namespaces=namespaces)


def compare_grids(namespaces: list[str], rate: int | None, options: Options, **work: Any) -> None:
    """The planner's grid beside the others. Without namespaces, on one host."""
    sides = [
        _side(namespaces, rate, grid=grid)
        if namespaces
        else Side(f"grid={grid}", step.measure, {"strategy": {"grid": grid}}, ranks=2)
        for grid in ("auto", (2, 1, 1), (1, 2, 1), (1, 1, 2))
    ]
    link = f"on the Slow link, {8 * rate / 1e6:.0f} Mbit/s each way" if rate else "on one host"
    medians = step.compare_steps(f"The planner's grid {link}", sides, options, **work)
    auto, *others = (cases[step.TIME] for cases in medians.values())
    print(f"\nThe planner's grid takes {auto / min(others):.2f} times as long as the fastest.")


def _compare(namespaces: list[str], rate: int, options: Options) -> None:
    sides = [_side(namespaces, None, overlap=False), _side(namespaces, rate, overlap=False)]
    sides += [_side(namespaces, rate, overlap=True), _side(namespaces, rate, overlap=True, comm_dtype="bf16")]
    title = f"Slow link: samples of a quarter of the synthetic graph, {8 * rate / 1e6:.0f} Mbit/s each way"
    free, serial, overlapped, halved = step.compare_steps(title, sides, options, TOLERANCE).values()

    computing, traffic = free[step.TIME], serial[step.TIME] - free[step.TIME]
    hidden, hideable = serial[step.TIME] - overlapped[step.TIME], min(computing, traffic)
    print(f"\nComputing takes {computing:.0f} ms and traffic {traffic:.0f} ms.")
    if hideable > 0:
        print(f"Overlap hides {hidden:.0f} ms: {hidden / hideable:.0%} of the time that could be hidden.")
    print(f"bf16 sends {halved[SENT] / overlapped[SENT]:.3f} of fp32's bytes, weight gradients and headers included.")


@contextmanager
def _joined_namespaces() -> Iterator[list[str]]:
    """Two new namespaces that reach only each other. Deleting them deletes their link."""
    names = [f"scalegnn-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as undo:
        for name in names:
            _call(f"ip netns add {name}")
            undo.callback(_call, f"ip netns delete {name}")
        _call(f"ip -n {names[0]} link add name {LINK} type veth peer name {LINK} netns {names[1]}")
        for host, name in enumerate(names, 1):
            _call(f"ip -n {name} link set dev {LINK} addrgenmode none")  # Gloo must find the one address below.
            _call(f"ip -n {name} address add 192.0.2.{host}/30 dev {LINK}")
            _call(f"ip -n {name} link set dev {LINK} up")
            _call(f"ip -n {name} link set dev lo up")
            _call(f"tc -n {name} qdisc add dev {LINK} root {_limit(10**9)}")  # Fails now if the kernel lacks tbf.
        yield names


def _limit(rate: int) -> str:
    # A small bucket, so that an idle link saves up nothing; a long queue, so that it drops nothing.
    return f"tbf rate {8 * rate}bit burst 256kb limit 64mb"


def _bytes_sent() -> int:
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith(f"{LINK}:"))


def _call(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True, text=True)
