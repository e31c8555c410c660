"""Slow link: Step on two hosts of one rank, whose link takes as long for a step as its computing does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import graphs, hosts, step
from benchmarks.harness import Options, Side, run_side
from benchmarks.measure import Measurement, now

SENT = "MB sent"
TOLERANCE = 2e-2  # bf16 keeps 8 bits


def run(options: Options) -> None:
    on_link(options, _compare)


def on_link(options: Options, compare: Callable[..., None], **work: Any) -> None:
    """Call `compare` with two hosts, and the bytes a second at which a step's traffic equals its computing."""
    try:
        with hosts.two_hosts() as pair:
            paths = {"path": graphs.synthetic(options.nodes), "tiny": graphs.tiny()}
            trial, _ = run_side(_side(pair, None, overlap=False), options, **paths | work, device="cpu")
            compare(pair, round(1e9 * trial[SENT].value / trial[step.TIME].value), options, **work)
    except hosts.Unavailable as error:
        print(f"\nLeft out: Slow link, as {error}.")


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
    hosts.limit(None)
    check = step.first_losses(step.with_scalegnn(tiny, 1, device, strategy, model))
    hosts.limit(rate)
    train = step.with_scalegnn(path, share, device, strategy, model)
    seconds, sent = step.per_step(train, read=lambda: np.array([now(), hosts.bytes_sent()]))
    return {step.TIME: Measurement(1000 * seconds, check), SENT: Measurement(sent / 1e6)}


def _side(pair: list[int], rate: int | None, **strategy: Any) -> Side:
    name = ", ".join(["slow" if rate else "unthrottled", *(f"{key}={value}" for key, value in strategy.items())])
    return Side(name, measure, {"strategy": strategy, "rate": rate}, ranks=2, hosts=pair)


def compare_grids(pair: list[int], rate: int | None, options: Options, **work: Any) -> None:
    """The planner's grid beside the others. Without a pair, on one host."""
    sides = [
        _side(pair, rate, grid=grid)
        if pair
        else Side(f"grid={grid}", step.measure, {"strategy": {"grid": grid}}, ranks=2)
        for grid in ("auto", (2, 1, 1), (1, 2, 1), (1, 1, 2))
    ]
    link = f"on the Slow link, {8 * rate / 1e6:.0f} Mbit/s each way" if rate else "on one host"
    medians = step.compare_steps(f"The planner's grid {link}", sides, options, **work)
    auto, *others = (cases[step.TIME] for cases in medians.values())
    print(f"\nThe planner's grid takes {auto / min(others):.2f} times as long as the fastest.")


def _compare(pair: list[int], rate: int, options: Options) -> None:
    sides = [_side(pair, None, overlap=False), _side(pair, rate, overlap=False)]
    sides += [_side(pair, rate, overlap=True), _side(pair, rate, overlap=True, comm_dtype="bf16")]
    title = f"Slow link: samples of a quarter of the synthetic graph, {8 * rate / 1e6:.0f} Mbit/s each way"
    free, serial, overlapped, halved = step.compare_steps(title, sides, options, TOLERANCE).values()

    computing, traffic = free[step.TIME], serial[step.TIME] - free[step.TIME]
    hidden, hideable = serial[step.TIME] - overlapped[step.TIME], min(computing, traffic)
    print(f"\nComputing takes {computing:.0f} ms and traffic {traffic:.0f} ms.")
    if hideable > 0:
        print(f"Overlap hides {hidden:.0f} ms: {hidden / hideable:.0%} of the time that could be hidden.")
    print(f"bf16 sends {halved[SENT] / overlapped[SENT]:.3f} of fp32's bytes, weight gradients and headers included.")
