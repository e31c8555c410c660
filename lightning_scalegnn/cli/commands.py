"""`fit`, `validate`, `test`, `predict` and `check`: a LightningCLI with this package's defaults."""

import json
import os
import warnings
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import Any, NoReturn

import lightning.pytorch.cli
import pytorch_lightning.cli
import torch
from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import register_type

from lightning_scalegnn import checking
from lightning_scalegnn.checking.report import Axes
from lightning_scalegnn.cli import task
from lightning_scalegnn.cli.mistakes import Mistake, condensed, unwrapped
from lightning_scalegnn.datamodule import ScaleGNNDataModule
from lightning_scalegnn.embedding import checkpoint as table_files
from lightning_scalegnn.graph import Graph
from lightning_scalegnn.strategy.predictions import ShardedPredictionWriter

STAGES = {"fit": ["train"], "validate": ["val"], "test": ["test"], "predict": []}  # and the splits that they score
_CLASSIFIER = "lightning_scalegnn.models.NodeClassifier"
_STRATEGY = "lightning_scalegnn.ScaleGNNStrategy"
_CHECK_OPTIONS = ("steps", "tolerance", "timeout")


class _ParseError(Mistake):
    pass


class _OtherModel(Exception):
    """Parse again without the default model, whose defaults would pass to arguments of the same names."""


def run(stage: str, options: list[str]) -> None:
    _in_the_models_package([stage, *options], run=True)


def check(options: list[str]) -> None:
    cli = _in_the_models_package(options, run=False)
    config = cli.config
    in_config = config.get("trainer.strategy.init_args.grid", "auto")
    grid = config.grid or ((2, 2, 2) if in_config == "auto" else in_config)
    if not checking.check(cli.model, cli.datamodule, grid, **{name: config[name] for name in _CHECK_OPTIONS}):
        raise SystemExit(1)


def _in_the_models_package(args: list[str], run: bool) -> lightning.pytorch.cli.LightningCLI:
    """Each Lightning package refuses the other's classes, and only parsing tells which one the model uses."""
    register_type(timedelta, lambda span: span.total_seconds(), _duration, fail_already_registered=False)
    warnings.filterwarnings("ignore", "LightningCLI's args parameter")
    args = [_with_class_path(*pair) for pair in pairwise(["", *args])]
    errors = []
    for package in (lightning.pytorch, pytorch_lightning):
        try:
            with unwrapped():
                with suppress(_OtherModel):
                    return _command_line(package, has_default=package is lightning.pytorch)(args, run)
                return _command_line(package, has_default=False)(args, run)
        except _ParseError as error:
            if "does not correspond to a subclass" not in str(error):
                raise Mistake(condensed(str(error))) from error
            errors.append(error)
    raise Mistake(condensed(str(errors[0]))) from errors[0]


def _with_class_path(previous: str, arg: str) -> str:
    """The strategy's short name cannot be followed by its options."""
    is_short_name = "--trainer.strategy=scalegnn" in (arg, f"{previous}={arg}")
    return arg.removesuffix("scalegnn") + _STRATEGY if is_short_name else arg


def _duration(value: object) -> timedelta:
    """Seconds, or h:mm:ss. YAML turns some of the latter into the former."""
    parts = reversed(str(value).split(":"))
    return timedelta(seconds=sum(float(part) * 60**place for place, part in enumerate(parts)))


def _command_line(package: Any, has_default: bool) -> Any:
    class Parser(package.cli.LightningArgumentParser):
        def error(self, message: str, ex: Exception | None = None) -> NoReturn:
            raise _ParseError(message) from ex  # without the pages of usage that would bury it

    class CommandLine(package.cli.LightningCLI):
        config: Namespace

        def __init__(self, args: list[str], run: bool) -> None:
            self._stage = args[0] if run else "check"
            strategy = {"class_path": _STRATEGY}
            super().__init__(
                package.LightningModule,
                package.LightningDataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                trainer_defaults={"strategy": strategy, "max_epochs": 100, "log_every_n_steps": 1},
                seed_everything_default=0,
                parser_class=Parser,
                parser_kwargs={"prog": "scalegnn" if run else "scalegnn check"},
                args=args,
                run=run,
            )

        def subcommands(self) -> dict[str, set[str]]:
            # Each command's parser takes a while to build.
            return {stage: skipped for stage, skipped in super().subcommands().items() if stage == self._stage}

        def add_arguments_to_parser(self, parser: ArgumentParser) -> None:
            parser.set_defaults({"data": {"class_path": "lightning_scalegnn.ScaleGNNDataModule"}})
            if has_default:
                parser.set_defaults({"model": {"class_path": _CLASSIFIER}})
            if self._stage == "predict":
                parser.add_argument("--output", default="predictions", help="A folder for the Parquet files.")
            if self._stage == "check":
                parser.add_argument("--grid", type=Axes | None, help="By default the strategy's, or else [2,2,2].")
                parser.add_function_arguments(checking.check, skip={"module", "datamodule", "grid"}, as_group=False)

        def _parse_ckpt_path(self) -> None:
            path = self.config.get(f"{self._stage}.ckpt_path")
            is_local = path and "://" not in str(path) and path not in ("best", "last", "hpc")
            if is_local and (model := _saved_model(path)):
                self.config = self.parser.parse_object({self._stage: {"model": model}}, self.config)
            model = self.config.get(f"{self._stage}.model" if self.config.get("subcommand") else "model")
            if has_default and model is not None and model.class_path != _CLASSIFIER:
                raise _OtherModel

        def instantiate_classes(self) -> None:
            """The data comes first, as the model's sizes depend on it."""
            config = self.config[self.subcommand] if self.subcommand else self.config
            datamodule = self._parser(self.subcommand).instantiate_classes(Namespace(data=config.data)).data
            if isinstance(datamodule, ScaleGNNDataModule):
                _fit_to_graph(config.model, datamodule, self._stage)
            del self.config_dump  # The hyperparameters to save come from here, sizes included.
            self.parser.add_instantiator(lambda *_, **__: datamodule, type(datamodule), subclasses=False, prepend=True)
            super().instantiate_classes()

        def instantiate_trainer(self, **kwargs: object) -> lightning.pytorch.Trainer | None:
            if self._stage == "check":
                return None
            if self._get(self.config, "trainer.logger") is False:
                self.save_config_callback = None  # It would write to the working folder, and refuse a second run.
            trainer = super().instantiate_trainer(**kwargs)
            if self._stage == "predict":
                trainer.callbacks.append(ShardedPredictionWriter(self._get(self.config, "output")))
            if self._stage != "fit" and self._get(self.config, "ckpt_path") is None and trainer.is_global_zero:
                warnings.warn("No `--ckpt_path` was given, so the model's weights are untrained.", stacklevel=1)
            return trainer

    return CommandLine


def _saved_model(path: str) -> dict[str, object]:
    """A checkpoint's hyperparameters, as the parser takes them."""
    file = os.path.join(path, table_files.MAIN) if table_files.is_sharded(path) else path
    if not os.path.isfile(file):
        raise Mistake(f"There is no checkpoint at {path}.")
    try:
        saved = dict(torch.load(file, "cpu", weights_only=True, mmap=True).get("hyper_parameters", {}))
    except Exception as error:  # A damaged file fails in zipfile, pickle or torch, each in its own way.
        raise Mistake(
            f"{path} cannot be read as a checkpoint of tensors and plain values ({type(error).__name__})."
        ) from error
    saved.pop("_instantiator", None)
    # The parser would take a plain dict for a group of options.
    saved = {name: json.dumps(v) if isinstance(v, dict) and "class_path" not in v else v for name, v in saved.items()}
    return {"class_path": saved.pop("_class_path"), "dict_kwargs": saved} if "_class_path" in saved else saved


def _fit_to_graph(model: Namespace, datamodule: ScaleGNNDataModule, stage: str) -> None:
    """Fill in the sizes that the model's options leave as `None`."""
    options, graph, walker = model.get("init_args", Namespace()), datamodule._graph, datamodule._walker
    found, labelled = task.structure(graph, walker), graph if isinstance(graph, Graph) else None
    if isinstance(graph, Graph):
        found |= task.sizes(graph)
    elif "node_type" in options and (node_type := task.labelled_type(graph, options["node_type"])) is not None:
        found = task.sizes(labelled := graph.nodes[node_type]) | found | {"node_type": node_type}
    for name, size in found.items():
        if name in options and options[name] is None:
            if name == "out_channels" and labelled is not None and isinstance(size, int):
                task.check_classes(labelled, size, " For a model that does not classify, pass `--model.out_channels`.")
            options[name] = size
    if model.class_path == _CLASSIFIER:
        if not isinstance(graph, Graph):
            raise Mistake(
                "NodeClassifier takes a graph of one node type, but this one is typed. Name another `--model`, such as "
                "`lightning_scalegnn.models.TypedNodeClassifier`."
            )
        splits = STAGES.get(stage, ["train", "test"])
        if "train" in splits and (val_mask := graph.tensor("val_mask")) is not None and val_mask.any():
            splits = [*splits, "val"]
        task.require(graph, splits, options)
