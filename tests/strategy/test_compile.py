"""Every way of asking for `torch.compile` trains as plain Lightning and plain Fabric do."""

from unittest import mock

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.session.report import Report
from support import graphs, ranks
from support.compiling import Counter
from support.graphs import CLASSES, FEATURES
from support.loops import CLOSE, launched, whole_graph
from support.training import QUIET, Residual, Steps

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, counter):
        super().__init__()
        self.encoder = torch.compile(nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.SiLU()), backend=counter)
        self.body = Residual()
        self.body.compile(backend=counter)
        self.head = nn.Linear(CLASSES, CLASSES)
        self.head.compile(backend=counter)
        self.blend = torch.compile(self.blend, backend=counter)

    def blend(self, h, x):
        return h * x.sigmoid()

    def forward(self, x, edge_index):
        return self.head(self.body(self.blend(self.encoder(x), x), edge_index))


def reported():
    lines = []
    own = Report.compiled_part

    def note(report, name, cause):
        with mock.patch.object(report, "_say", lines.append):
            own(report, name, cause)

    return lines, mock.patch.object(Report, "compiled_part", note)


def fit(package, devices, loading, **options):
    torch.manual_seed(0)
    counter = Counter()
    module = type("Classifier", (Steps, {"L": L, "pl": pl}[package].LightningModule), {})(Net(counter))
    if devices:
        options |= {"strategy": ScaleGNNStrategy(strict=True, data_parallel=1), "devices": devices}
    trainer = {"L": L, "pl": pl}[package].Trainer(**QUIET | options, max_epochs=3)
    datamodule = ScaleGNNDataModule(graphs.directed(), **loading)
    lines, reporting = reported()
    with reporting, torch.compiler.set_stance("default" if devices else "force_eager"):
        trainer.fit(torch.compile(module, backend=counter), datamodule=datamodule)
        scores = trainer.test(module, datamodule=datamodule, verbose=False)
    weights = {name: weight.cpu() for name, weight in trainer.strategy.lightning_module_state_dict().items()}
    return (module.losses, scores, weights), lines, counter.rows


@pytest.mark.parametrize(
    ("package", "loading"), [("L", {"batch_size": 34}), pytest.param("pl", {}, marks=pytest.mark.long)]
)
def test_a_compiled_module_with_compiled_parts_trains_as_under_plain_lightning(package, loading):
    [(expected, _, _)] = ranks.run(1, fit, package, None, loading)
    for got, lines, rows in ranks.run(2, fit, package, 2, loading):
        assert_close(got, expected, **CLOSE)
        assert rows and max(rows) < 67
        for name in ("net.encoder", "net.head", "net.blend"):
            assert f"ScaleGNN runs `{name}` compiled, on each rank's rows." in lines
        for name in ("net.body", "Classifier.training_step"):
            assert any(line.startswith(f"ScaleGNN runs `{name}` as written") for line in lines)


def test_another_strategy_that_cannot_compile_still_refuses():
    module = type("Classifier", (Steps, L.LightningModule), {})()
    trainer = L.Trainer(**QUIET)
    trainer._accelerator_connector.strategy = mock.Mock()
    with pytest.raises(RuntimeError, match="compiled model is incompatible"):
        trainer.fit(torch.compile(module))


def loop(strategy, is_compiled_first):
    torch.manual_seed(0)
    counter = Counter()
    net = nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, FEATURES))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with launched(strategy) as fabric:
        model, optimizer = fabric.setup(torch.compile(net, backend=counter) if is_compiled_first else net, optimizer)
        model = model if is_compiled_first else torch.compile(model, backend=counter)
        errors = torch.compile(lambda out, x: (out - x).square(), backend=counter)
        data = fabric.strategy.batch_to_device(whole_graph())
        for _ in range(3):
            optimizer.zero_grad()
            fabric.backward(errors(model(data.x), data.x).mean())
            optimizer.step()
        return model.state_dict(), counter.rows


@pytest.mark.parametrize("is_compiled_first", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_compiled_model_and_loss_train_as_under_plain_fabric(is_compiled_first):
    [(expected, _)] = ranks.run(1, loop, "auto", is_compiled_first)
    for weights, rows in ranks.run(2, loop, None, is_compiled_first):
        assert_close(weights, expected, **CLOSE)
        assert len(rows) == 6 and max(rows) < 67
