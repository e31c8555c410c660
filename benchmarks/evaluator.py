"""One fast evaluation of the residual SAGE's weights on the whole graph, for every side of Time to accuracy."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import graphs, models, trainees
from scalegnn_kernels import Csr, spmm


class Evaluator:
    """Computes only the rows that reach a validation node."""

    def __init__(self, graph: dict[str, Tensor]) -> None:
        source, target = graph["edge_index"]
        values = 1 / target.bincount()[target]
        self._y, self._layers = graph["y"][graph["val_mask"]], []
        outputs = graph["val_mask"]
        for _ in range(models.LAYERS):
            edges = outputs[target]
            inputs = outputs.index_fill(0, source[edges], True)
            row, col = outputs.cumsum(0)[target[edges]] - 1, inputs.cumsum(0)[source[edges]] - 1
            block, order = Csr.from_coo(row, col, (int(outputs.sum()), int(inputs.sum())))
            self._layers.insert(0, (block.with_values(values[edges][order]), outputs[inputs].nonzero()[:, 0]))
            outputs = inputs
        # The first layer is affine, so the first aggregation can be done once, on the features and a column of ones.
        x, (block, kept) = F.pad(graph["x"][outputs], (0, 1), value=1), self._layers[0]
        self._x, self._aggregated_x = x[kept], spmm(block, x)

    def score(self, weights: dict[str, np.ndarray]) -> float:
        return models.score(self.logits({name: torch.from_numpy(array) for name, array in weights.items()}), self._y)

    def logits(self, weights: dict[str, Tensor]) -> Tensor:
        first = torch.cat([weights["first.weight"], weights["first.bias"][:, None]], 1)
        x = F.linear(self._x, first)
        for layer, (block, kept) in enumerate(self._layers):
            weight, bias = weights[f"convs.{layer}.lin_l.weight"], weights[f"convs.{layer}.lin_l.bias"]
            if layer == 0:
                h = F.linear(self._aggregated_x, weight @ first, bias)
            else:
                h, x = F.linear(spmm(block, x), weight, bias), x[kept]
            h.addmm_(x, weights[f"convs.{layer}.lin_r.weight"].T)
            h = F.layer_norm(h, h.shape[1:], weights[f"norms.{layer}.weight"], weights[f"norms.{layer}.bias"])
            x += h.relu_()
        return F.linear(x, weights["last.weight"], weights["last.bias"])


@torch.no_grad()
def check_against_pyg() -> None:
    graph = graphs.load(graphs.tiny())
    net = trainees.residual_sage(graph).eval()
    for parameter in net.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    expected = net(graph["x"], graph["edge_index"])[graph["val_mask"]]
    torch.testing.assert_close(Evaluator(graph).logits(net.state_dict()), expected, rtol=1e-4, atol=1e-4)
