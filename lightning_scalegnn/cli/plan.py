"""`scalegnn plan`: the planner's estimates, for a graph and a cluster that need not be at hand."""

import argparse
import json
from dataclasses import replace
from typing import NoReturn

import torch

from lightning_scalegnn import planner
from lightning_scalegnn.cli import task
from lightning_scalegnn.cli.mistakes import Mistake
from lightning_scalegnn.graph import TypedGraph
from lightning_scalegnn.io.opening import open_graph
from lightning_scalegnn.models.classifiers import ARCHITECTURES, NodeClassifier
from lightning_scalegnn.planner.choice import what_would_fit
from lightning_scalegnn.utils.units import format_bytes, format_seconds, parse_bytes

_GIGABIT = 1e9 / 8
_MEMORY = {"cpu": "16GB", "gpu": "80GB"}


def main(args: list[str]) -> None:
    options = _parser().parse_args(args)
    graph, classes = _workload(options)
    workload = _neighbourhoods(graph, options) if options.num_neighbors else graph
    cluster, model = _cluster(options), _model(options, workload.features, classes)
    chosen = planner.choose(options.data_parallel, workload, model, cluster)
    estimates = planner.estimates(options.data_parallel, workload, model, cluster)
    whole = replace(graph, num_nodes=graph.graph_nodes, training=False, loss_share=1.0)
    evaluation = planner.choose(1, whole, model, cluster)
    replicas = planner.most_replicas(workload, model, cluster) if workload.hops else None
    if options.json:
        grids = [_as_json(estimate, cluster) for estimate in estimates]
        found = {"grids": grids, "auto": chosen.shape.axes, "evaluation": _as_json(evaluation, cluster)}
        print(json.dumps(found | ({"data_parallel": replicas} if replicas else {})))
    else:
        _describe(options, graph, workload, cluster)
        shown = estimates[: options.top]
        _print_estimates(shown if chosen in shown else [*shown, chosen], chosen, cluster)
        if reason := planner.explain(chosen, workload, model, cluster):
            print(f"\n{reason}")
        if replicas:
            print(f"\nNeighbourhoods are fastest with as many replicas as fit: use `data_parallel={replicas}`.")
        needs = f"{format_seconds(evaluation.seconds)} and {format_bytes(evaluation.memory)} a rank"
        print(f"\nEvaluating the whole graph on the grid {evaluation.shape} takes about {needs}.")
        if planner.budget_to_fit(evaluation.shape, whole, model, cluster):
            print("That does not fit at once, so it will be tiled.")
        elif evaluation.memory > cluster.memory:
            print(f"That does not fit. {what_would_fit(evaluation.shape, whole, model, cluster, 'eval_batch_size')}")
    if chosen.memory > cluster.memory:
        advice = what_would_fit(chosen.shape, workload, model, cluster, "batch_size")
        raise Mistake(f"No grid trains in {format_bytes(cluster.memory)} a rank. {advice}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mistake(message)


def _count(text: str) -> int:
    """Such as 111059956, 1_000 or 1.6e9."""
    value = _rate(text)
    if value != int(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(value)


def _rate(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = 0
    if not 0 < value < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")
    return value


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("scalegnn plan", description="Predict a training step's time and memory on each grid.")
    add = parser.add_argument_group("the graph: a path, or its sizes").add_argument
    add("graph", nargs="?", metavar="STORE", help="a store, an OGB folder or a .npz file")
    add("--nodes", type=_count)
    add("--edges", type=_count, help="directed: an undirected edge counts twice")
    add("--features", type=_count)
    add("--classes", type=_count)
    add("--loss-share", type=_rate, help="of a batch's nodes that the loss reads (default: the graph's, or 1)")
    add("--batch-size", type=_count, help="nodes in a sample, or its seeds (default: the whole graph)")
    add("--num-neighbors", type=int, nargs="+", metavar="FAN_OUT", help="plan for neighbourhoods; -1 takes all")
    add = parser.add_argument_group("the model").add_argument
    add("--architecture", choices=ARCHITECTURES, default="residual_gcn", help="(default: %(default)s)")
    add("--hidden-channels", type=_count, default=256, help="(default: %(default)s)")
    add("--num-layers", type=_count, default=3, help="(default: %(default)s)")
    add("--heads", type=_count, default=4, help="of gat and transformer (default: %(default)s)")
    add("--comm-dtype", choices=["fp32", "bf16"], default="fp32", help="(default: %(default)s)")
    add = parser.add_argument_group("the cluster").add_argument
    add("--device", choices=["cpu", "gpu"], default="gpu", help="sets the defaults below (default: %(default)s)")
    add("--hosts", type=_count, default=1, help="(default: %(default)s)")
    add("--ranks-per-host", type=_count, default=8, help="(default: %(default)s)")
    add("--data-parallel", type=_count, default=1, help="replicas (default: %(default)s)")
    add("--cores", type=_count, default=1, help="of a CPU rank (default: %(default)s)")
    add("--memory", help=f"of a rank (default: {_MEMORY['gpu']} on a GPU, {_MEMORY['cpu']} on a CPU)")
    add("--memory-budget", help="the strategy's `memory_budget`; the times leave its transfers out (default: none)")
    add("--cluster", metavar="FILE", help="the rates that `scalegnn doctor --output` measured")
    cpu, gpu = (planner.Cluster.of(device, 1, 1, 0) for device in ("cpu", "gpu"))
    for name, meaning in (("bandwidth", "of a host's link"), ("local_bandwidth", "from a rank to others of its host")):
        on_gpu, on_cpu = (getattr(cluster, name) / _GIGABIT for cluster in (gpu, cpu))
        text = f"{meaning} (default: {on_gpu:g} with GPUs, {on_cpu:g} with CPUs)"
        add(f"--{name.replace('_', '-')}", type=_rate, metavar="GBIT/S", help=text)
    parser.add_argument("--top", type=_count, default=10, help="grids to show (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print every grid as JSON")
    return parser


def _workload(options: argparse.Namespace) -> tuple[planner.Workload, int]:
    stated = {name: getattr(options, name) for name in ("nodes", "edges", "features", "classes")}
    if options.graph is None:
        workload = planner.Workload(stated["nodes"], stated["edges"], stated["features"], stated["nodes"])
    elif stated["nodes"] or stated["edges"]:
        raise Mistake("Pass a graph's path, or `--nodes` and `--edges`, but not both.")
    else:
        graph = open_graph(options.graph)
        if isinstance(graph, TypedGraph):
            raise Mistake(
                "`plan` covers graphs of one node type, but this one is typed. Pass its `--nodes` and `--edges`."
            )
        sizes = task.sizes(graph)
        if not stated["classes"]:
            task.check_classes(graph, sizes.get("out_channels", 0))
        workload = replace(planner.Workload.of(graph), features=stated["features"] or sizes.get("in_channels", 0))
        stated = {"features": workload.features, "classes": stated["classes"] or sizes.get("out_channels")}
    if missing := [f"`--{name}`" for name, size in stated.items() if not size]:
        raise Mistake(f"Pass {', '.join(missing)}" + (", or the path of a graph." if options.graph is None else "."))
    if (options.loss_share or 0) > 1:
        raise Mistake(f"`--loss-share` is {options.loss_share:g}, but must be at most 1.")
    num_nodes = min(options.batch_size or workload.graph_nodes, workload.graph_nodes)
    loss_share = options.loss_share or workload.loss_share
    return replace(workload, num_nodes=num_nodes, loss_share=loss_share), stated["classes"]


def _neighbourhoods(graph: planner.Workload, options: argparse.Namespace) -> planner.Workload:
    if options.batch_size is None or min(options.num_neighbors) < -1:
        raise Mistake("`--num-neighbors` takes fan-outs of 0 or more, or -1, and needs the seeds' `--batch-size`.")
    return graph.neighbourhoods(graph.num_nodes, options.num_neighbors)


def _model(options: argparse.Namespace, features: int, classes: int) -> planner.Model:
    layers = {name: getattr(options, name) for name in ("architecture", "hidden_channels", "num_layers", "heads")}
    with torch.device("meta"):
        module = NodeClassifier(features, max(classes, 2), multilabel=False, **layers)
    return replace(planner.Model.of(module), wire_bytes=2 if options.comm_dtype == "bf16" else 4)


def _cluster(options: argparse.Namespace) -> planner.Cluster:
    ranks = options.hosts * options.ranks_per_host
    if ranks % options.data_parallel:
        raise Mistake(f"`--data-parallel` is {options.data_parallel}, but must divide the {ranks} ranks.")
    memory = parse_bytes("`--memory`", options.memory or _MEMORY[options.device])
    rates = {name: rate * _GIGABIT for name in ("bandwidth", "local_bandwidth") if (rate := getattr(options, name))}
    rates = (planner.read_rates(options.cluster) if options.cluster else {}) | rates
    rates["budget"] = parse_bytes("`--memory-budget`", options.memory_budget or "inf")
    return replace(planner.Cluster.of(options.device, ranks, options.ranks_per_host, memory, options.cores), **rates)


def _describe(
    options: argparse.Namespace, graph: planner.Workload, workload: planner.Workload, cluster: planner.Cluster
) -> None:
    print(
        f"Graph: {graph.graph_nodes:,} nodes, {graph.graph_edges:,} edges, {graph.features:,} features.\n"
        f"Batch: {workload.num_nodes:,} nodes, about {round(workload.num_edges):,} edges.\n"
        f"Model: {options.architecture}, {options.num_layers} layers of width {options.hidden_channels}.\n"
        f"Cluster: {options.hosts:,} x {options.ranks_per_host} {options.device.upper()} ranks with "
        f"{format_bytes(cluster.memory)} each; {cluster.bandwidth / _GIGABIT:g} Gbit/s between hosts, "
        f"{cluster.local_bandwidth / _GIGABIT:g} inside one.\n\nPredicted for one rank and one training step:"
    )


def _print_estimates(estimates: list[planner.Estimate], chosen: planner.Estimate, cluster: planner.Cluster) -> None:
    print(f"{'grid':<18}" + "".join(f"{name:>14}" for name in ("time", "computing", "communicating", "sent", "memory")))
    for estimate in estimates:
        times = map(format_seconds, (estimate.seconds, estimate.computing, estimate.communicating))
        cells = (*times, format_bytes(estimate.bytes_sent), format_bytes(estimate.memory))
        mark = '  <- grid="auto"' if estimate == chosen else ""
        note = "  does not fit" if estimate.memory > cluster.memory else mark
        print(f"{estimate.shape.axes!s:<18}" + "".join(f"{cell:>14}" for cell in cells) + note)


def _as_json(estimate: planner.Estimate, cluster: planner.Cluster) -> dict[str, object]:
    figures = {name: getattr(estimate, name) for name in ("seconds", "bytes_sent", "bytes_between_hosts", "memory")}
    return {"grid": estimate.shape.axes, **figures, "fits": estimate.memory <= cluster.memory}
