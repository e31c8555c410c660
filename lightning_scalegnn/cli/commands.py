"""`fit`, `validate`, `test`, `predict` and `check`: a LightningCLI with this package's defaults."""

import json
import os
import warnings
from datetime import timedelta
from itertools import pairwise
from typing import Any, NoReturn

import lightning.pytorch.cli
import pytorch_lightning.cli
import torch
from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import register_type

from lightning_scalegnn import checking, schema
from lightning_scalegnn.checking.report import Axes
from lightning_scalegnn.cli import task
from lightning_scalegnn.cli.mistakes import Mistake, condensed, unwrapped
from lightning_scalegnn.embedding import checkpoint as table_files
from lightning_scalegnn.graph import Graph
from lightning_scalegnn.graph.splits import mask_of
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.models.class_paths import public_path
from lightning_scalegnn.strategy.predictions import ShardedPredictionWriter

STAGES = {"fit": ["train"], "validate": ["val"], "test": ["test"], "predict": []}  # and the splits that they score
_CLASSIFIER = "lightning_scalegnn.models.NodeClassifier"
_TYPED_CLASSIFIER = "lightning_scalegnn.models.TypedNodeClassifier"
_LINK_SAGE = "lightning_scalegnn.models.LinkSAGE"
_STRATEGY = "lightning_scalegnn.ScaleGNNStrategy"
_IF_NO_CLASSES = " For a model that does not classify, pass `--model.regression true` or `--model.out_channels`."
_CHECK_OPTIONS = ("steps", "tolerance", "timeout")


class _ParseError(Mistake):
    pass


class _OtherModel(Exception):
    """Parse again with another default model, or none. Its defaults would pass to arguments of the same names."""

    def __init__(self, default: str | None) -> None:
        self.default = default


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
                try:
                    return _command_line(package, _CLASSIFIER if package is lightning.pytorch else None)(args, run)
                except _OtherModel as other:
                    default = other.default
                return _command_line(package, default)(args, run)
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


def _command_line(package: Any, default_model: str | None) -> Any:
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
            if default_model:
                parser.set_defaults({"model": {"class_path": default_model}})
            if self._stage == "predict":
                parser.add_argument("--output", default="predictions", help="A folder for the Parquet files.")
            if self._stage == "check":
                parser.add_argument("--grid", type=Axes | None, help="By default the strategy's, or else [2,2,2].")
                parser.add_function_arguments(checking.check, skip={"module", "datamodule", "grid"}, as_group=False)

        def _parse_ckpt_path(self) -> None:
            path = self.config.get(f"{self._stage}.ckpt_path")
            is_local = path and "://" not in str(path) and path not in ("best", "last", "hpc")
            checkpoint = _checkpoint(path) if is_local else {}
            self._schema, self._is_trained = schema.in_checkpoint(checkpoint), bool(path)
            if saved := _saved_model(checkpoint):
                self.config = self.parser.parse_object({self._stage: {"model": saved}}, self.config)
            model = self.config.get(f"{self._stage}.model" if self.config.get("subcommand") else "model")
            if default_model and model is not None and model.class_path != default_model:
                raise _OtherModel(model.class_path if "class_path" in saved else None)

        def instantiate_classes(self) -> None:
            """The data comes first, as the model's sizes depend on it."""
            config = self.config[self.subcommand] if self.subcommand else self.config
            config.model.class_path = public_path(config.model.class_path)
            if self._stage == "predict" and config.model.class_path == _TYPED_CLASSIFIER:
                _predict_its_type(config.model, config.data.get("init_args", Namespace()))
            datamodule = self._parser(self.subcommand).instantiate_classes(Namespace(data=config.data)).data
            if isinstance(datamodule, ScaleGNNDataModule):
                if default_model == _CLASSIFIER and not (self._is_trained or isinstance(datamodule._graph, Graph)):
                    raise _OtherModel(_TYPED_CLASSIFIER)
                if self._schema:
                    datamodule._match(self._schema)
                _fit_to_graph(config.model, datamodule, self._stage, self._is_trained)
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
            is_untrained = self._stage != "fit" and self._get(self.config, "ckpt_path") is None
            if is_untrained and type(self.model).__module__.startswith("lightning_scalegnn."):
                raise Mistake(f"`{self._stage}` needs a trained model. Pass the checkpoint of `fit` as `--ckpt_path`.")
            if is_untrained and trainer.is_global_zero:  # The user's module may load weights by itself.
                warnings.warn(
                    "No `--ckpt_path` was given, so the model keeps the weights that it is built with.", stacklevel=1
                )
            return trainer

    return CommandLine


def _checkpoint(path: str) -> dict[str, Any]:
    file = os.path.join(path, table_files.MAIN) if table_files.is_sharded(path) else path
    if not os.path.isfile(file):
        raise Mistake(f"There is no checkpoint at {path}.")
    try:
        return dict(torch.load(file, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # A damaged file fails in zipfile, pickle or torch, each in its own way.
        raise Mistake(
            f"{path} cannot be read as a checkpoint of tensors and plain values ({type(error).__name__})."
        ) from error


def _saved_model(checkpoint: dict[str, Any]) -> dict[str, object]:
    """Its hyperparameters, as the parser takes them."""
    saved = dict(checkpoint.get("hyper_parameters", {}))
    saved.pop("_instantiator", None)
    # The parser would take a plain dict for a group of options.
    saved = {name: json.dumps(v) if isinstance(v, dict) and "class_path" not in v else v for name, v in saved.items()}
    return {"class_path": saved.pop("_class_path"), "dict_kwargs": saved} if "_class_path" in saved else saved


def _predict_its_type(model: Namespace, data: Namespace) -> None:
    """A later export has no split that would tell where neighbourhoods start."""
    if data.get("num_neighbors") and data.get("input_pred_nodes") is None:
        data["input_pred_nodes"] = model.get("init_args.node_type")


def _fit_to_graph(model: Namespace, datamodule: ScaleGNNDataModule, stage: str, is_trained: bool) -> None:
    """Fill in the sizes that the model's options leave as `None`."""
    options, graph, walker = model.get("init_args", Namespace()), datamodule._graph, datamodule._walker
    found, labelled = task.structure(graph, walker), graph if isinstance(graph, Graph) else None
    if isinstance(graph, Graph):
        found |= task.sizes(graph)
    elif "node_type" in options and (node_type := task.labelled_type(graph, options["node_type"])) is not None:
        found = task.sizes(labelled := graph.nodes[node_type]) | found | {"node_type": node_type}
    is_ready_made = model.class_path in (_CLASSIFIER, _TYPED_CLASSIFIER)
    if is_ready_made and isinstance(graph, Graph) != (model.class_path == _CLASSIFIER):
        kinds = ("a typed graph", "has no types") if isinstance(graph, Graph) else ("a graph without types", "is typed")
        raise Mistake("The model takes {}, but this one {}. Leave out `--model`, and fit anew.".format(*kinds))
    if is_ready_made and not is_trained:
        found |= task.encoding(graph) | task.prediction(graph, labelled, options)
    elif model.class_path == _LINK_SAGE and not is_trained:
        found |= task.encoding(graph)
    for name, size in found.items():
        if name in options and options[name] is None:
            if name == "out_channels" and labelled and isinstance(size, int) and "regression" not in found:
                task.check_classes(labelled, size, _IF_NO_CLASSES)
            options[name] = size
    splits = STAGES.get(stage, ["train", "test"])
    if is_ready_made and labelled is not None:
        if "train" in splits and (val_mask := mask_of(labelled, "val")) is not None and val_mask.any():
            splits = [*splits, "val"]
        if isinstance(graph, Graph):
            task.require(graph, splits, options)
        elif all(nodes is None for nodes in datamodule._nodes.values()):
            task.require_labels(labelled, splits, options)
