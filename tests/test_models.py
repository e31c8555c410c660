"""The ready-made classifier, against plain Lightning and against scikit-learn."""

import lightning as L
import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, roc_auc_score
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.models import NodeClassifier
from support import graphs, ranks
from support.graphs import CLASSES, FEATURES
from support.training import QUIET


def labelled(kind):
    data = graphs.directed()
    if kind == "many":
        data.y = (data.x[:, :3] > 0).long()
        return data, {"out_channels": 3, "multilabel": True}
    if kind == "binary":
        data.y = data.y % 2
        return data, {"out_channels": 2}
    if kind == "column":  # as OGB stores it, with a node that has no label
        data.y = data.y[:, None].float()
        data.y[0], data.train_mask[0], data.val_mask[0], data.test_mask[0] = torch.nan, False, False, False
    return data, {"out_channels": CLASSES}


def fit_test_predict(data, options, grid=None):
    torch.manual_seed(0)
    module = NodeClassifier(FEATURES, hidden_channels=8, num_layers=2, dropout=0, **options)
    datamodule = ScaleGNNDataModule(data, batch_size=40)
    on_grid = {"strategy": ScaleGNNStrategy(grid, strict=True), "devices": 2} if grid else {}
    trainer = L.Trainer(max_epochs=1, **QUIET, **on_grid)
    trainer.fit(module, datamodule=datamodule)
    scores = trainer.test(module, datamodule=datamodule, verbose=False)[0]
    return scores, trainer.predict(module, datamodule=datamodule)[0]


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("gcn", "column"),
        ("sage", "many"),
        ("gat", "one"),
        ("residual_gcn", "binary"),
        ("transformer", "one"),
        ("mlp", "one"),
    ],
)
def test_a_strict_grid_gives_plain_lightnings_predictions_and_scikit_learns_scores(architecture, kind):
    data, options = labelled(kind)
    options["architecture"] = architecture
    ((_, expected),) = ranks.run(1, fit_test_predict, data, options)

    for scores, predictions in ranks.run(2, fit_test_predict, data, options, (2, 1, 1)):
        assert_close(predictions, expected, rtol=0, atol=2e-3)  # Adam magnifies rounding in tiny gradients.
        y, got = data.y[data.test_mask].flatten(), predictions[data.test_mask]
        guesses = (got > 0.5).flatten() if kind == "many" else got.argmax(1)
        assert scores["test_acc"] == pytest.approx(accuracy_score(y, guesses))
        assert ("test_auroc" in scores) == (kind in ("many", "binary"))
        if "test_auroc" in scores:
            area = roc_auc_score(data.y[data.test_mask], got if kind == "many" else got[:, 1])
            assert scores["test_auroc"] == pytest.approx(area)


@pytest.mark.parametrize("targets", [1, 2])
def test_regression_on_raw_features_gives_plain_lightnings_predictions_and_their_errors(targets):
    data, options = graphs.directed(), {"out_channels": targets, "regression": True, "standardize": True}
    data.y = (1000 + 50 * data.x[:, :targets]).squeeze(1)
    data.x[:, 0], data.x[::5, 1] = (3 * data.x[:, 0]).exp(), torch.nan
    ((_, expected),) = ranks.run(1, fit_test_predict, data, options)
    for scores, predictions in ranks.run(2, fit_test_predict, data, options, (2, 1, 1)):
        assert_close(predictions, expected, rtol=2e-4, atol=0)
        errors = (predictions - data.y)[data.test_mask]
        assert scores["test_mae"] == pytest.approx(float(errors.abs().mean()), rel=1e-4)
        assert scores["test_rmse"] == pytest.approx(float(errors.square().mean().sqrt()), rel=1e-4)


def test_a_sample_without_a_training_node_logs_no_loss():
    logged = []
    note = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: logged.append(trainer.callback_metrics.get("train_loss"))
    )
    datamodule = ScaleGNNDataModule(graphs.directed(), 10, input_train_nodes=[3])
    L.Trainer(max_epochs=2, callbacks=note, **QUIET).fit(NodeClassifier(FEATURES, CLASSES), datamodule=datamodule)
    assert logged[-1] is not None and all(loss is None or loss > 0 for loss in logged)


def test_a_subclass_written_for_the_first_release_still_trains():
    class Mine(NodeClassifier):
        def __init__(self):
            super().__init__(4, CLASSES)
            self.encoder = torch.nn.Linear(FEATURES, 4)

        def forward(self, x, edge_index, edge_weight=None):
            return super().forward(self.encoder(x), edge_index, edge_weight)

    trainer = L.Trainer(max_epochs=1, **QUIET)
    trainer.fit(Mine(), datamodule=ScaleGNNDataModule(graphs.directed()))
    assert trainer.callback_metrics["train_loss"].isfinite()


@pytest.mark.parametrize("architecture", ["gcn", "sage", "gat", "residual_gcn", "transformer", "mlp"])
def test_only_the_mlp_ignores_the_edges(architecture):
    data, module = graphs.directed(), NodeClassifier(FEATURES, CLASSES, architecture=architecture).eval()
    same = torch.equal(module(data.x, data.edge_index), module(data.x, data.edge_index[:, :0]))
    assert same == (architecture == "mlp")


def test_numpy_and_tensor_sizes_are_saved_as_plain_values():
    module = NodeClassifier(np.int64(FEATURES), torch.tensor(CLASSES), np.False_, lr=np.float32(0.5))
    assert {type(value) for value in module.hparams.values()} == {int, float, bool, str}
    assert NodeClassifier(**module.hparams).hparams == module.hparams


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "gin"}, "'gin', but must be one of"),
        ({"num_layers": 0}, "`num_layers` is 0"),
        ({"dropout": 1.5}, "from 0 to 1"),
        ({"architecture": "gat", "heads": 3}, "multiple of the 3 `heads`"),
        ({"out_channels": None}, "needs `in_channels` and `out_channels`"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        NodeClassifier(**{"in_channels": FEATURES, "out_channels": CLASSES} | options)
