"""Steps that could tell deferred work from work that is done at once."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import graphs
from support.shards import Cases, compare


def input_written_later(layers, batch):
    x = batch.x.detach() * 1
    with torch.no_grad():
        hidden = layers[0](x).relu()
        x[:2].mul_(5)
        x.add_(1)
    return hidden


def input_written_through_an_ordinary_view(layers, batch):
    x = batch.x.detach() * 1
    row = x[1]
    with torch.no_grad():
        hidden = layers[0](x)
        row.zero_()
    return x.sum(), hidden


def weight_changed_later(layers, batch):
    hidden = layers[0](batch.x).relu()
    with torch.no_grad():
        layers[0].weight.mul_(2)
    return hidden.detach()


def written_in_place_while_pending(layers, batch):
    hidden = layers[0](batch.x)
    before = hidden.sigmoid()
    same = F.relu(hidden.add_(layers[1].bias), inplace=True)
    return before, hidden, same is hidden


def used_twice(layers, batch):
    hidden = layers[0](batch.x) + layers[1].bias
    return hidden.relu() + hidden, hidden[batch.val_mask], hidden.tanh()[batch.val_mask]


def selections_do_not_alias(layers, batch):
    hidden = layers[0](batch.x)
    first, second = hidden[batch.val_mask], hidden[batch.val_mask]
    return first.mul_(2), second, hidden


def gradient_of_a_tensor_that_was_skipped(layers, batch):
    hidden = layers[0](batch.x).relu()
    out = layers[1](hidden)
    loss = out[batch.val_mask].square().sum() + out[batch.test_mask].sum() + hidden.mean()
    hidden.retain_grad()
    loss.backward(retain_graph=True)
    return hidden.grad.clone(), torch.autograd.grad(loss, (hidden, out), retain_graph=True)


def other_modes_at_evaluation(layers, batch):
    hidden = layers[0](batch.x).relu()
    with torch.no_grad(), torch.autocast("cpu"):
        frozen = hidden + hidden
        total = hidden.sum()
    return hidden, frozen.requires_grad, frozen, total


def pending_input_of_a_checkpoint(layers, batch):
    return checkpoint(lambda h: layers[1](h).relu(), layers[0](batch.x).tanh(), use_reentrant=False)


def long_chain(layers, batch):
    hidden = layers[0](batch.x)
    for _ in range(400):
        hidden = hidden.tanh() + layers[1].bias
    return hidden


def computed_on_one_rank_only(layers, batch):
    hidden = layers[1](layers[0](batch.x).relu())
    if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
        repr(hidden.argmax(-1))
    return hidden[batch.val_mask]


def input_written_after_a_pass_kept_it(layers, batch):
    hidden = layers[0](batch.x) * 2
    for _ in range(2):
        hidden += layers[1](hidden.relu()).clone()
    hidden += checkpoint(layers[1], hidden.tanh(), use_reentrant=False)
    return hidden


def slice_of_a_pending_tensor_is_a_view(layers, batch):
    first, second = layers[0](batch.x), layers[0](batch.x)
    head, tail = first[:5], second[-5:]
    head.mul_(2)
    second.add_(1)
    return first, head, second, tail


def gradient_after_a_write(layers, batch):
    hidden = layers[0](batch.x)
    rows = hidden[batch.val_mask]
    hidden.mul_(2)
    return torch.autograd.grad(rows.sum() + hidden.sum(), hidden, retain_graph=True), hidden


def backward_to_chosen_inputs(layers, batch):
    torch.special.log_softmax(layers[0](batch.x), 1)[:, 0].sum().backward(inputs=[batch.x])
    return batch.x.grad, layers[0].weight.grad is None


STEPS = [
    input_written_after_a_pass_kept_it,
    slice_of_a_pending_tensor_is_a_view,
    gradient_after_a_write,
    backward_to_chosen_inputs,
    input_written_later,
    input_written_through_an_ordinary_view,
    weight_changed_later,
    written_in_place_while_pending,
    used_twice,
    selections_do_not_alias,
    gradient_of_a_tensor_that_was_skipped,
    other_modes_at_evaluation,
    pending_input_of_a_checkpoint,
    long_chain,
    computed_on_one_rank_only,
]
CASES = Cases(
    {case.__name__: case for case in STEPS},
    lambda grid, case: compare(
        grid, graphs.sample_of(graphs.directed()), case, lambda: nn.ModuleList([nn.Linear(11, 6), nn.Linear(6, 6)])
    ),
)
