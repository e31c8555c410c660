"""Losses: each rank scores its rows, and the mean divides by the global count."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import get_enum, legacy_get_string

from lightning_scalegnn.comm.collectives import replicated_sum
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.pointwise import pointwise
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, rule, sharded
from lightning_scalegnn.tensor.sharded import ShardedTensor
from scalegnn_kernels.autograd import Function


def _pop_reduction(options: dict[str, Any]) -> str:
    reduction, legacy = options.pop("reduction", "mean"), [options.pop(key, None) for key in ("size_average", "reduce")]
    return reduction if legacy == [None, None] else legacy_get_string(*legacy)


def _is_zero_if_empty(rows: Tensor) -> bool:
    """torch's mean over no rows is NaN, with a gradient of zeros. A sample may have none by chance.

    Elsewhere in evaluation, a loss of 0 would pass for the best of all.
    """
    return torch.is_grad_enabled() or (isinstance(rows, ShardedTensor) and rows.rows.nodes.is_sample)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    require(reduction in ("none", "sum", "mean", "batchmean"))
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = losses.numel() if reduction == "mean" else len(losses)
    if count == 0 and _is_zero_if_empty(losses):
        count = 1
    return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / count).to(losses.dtype)


@rule("""
    F.binary_cross_entropy F.binary_cross_entropy_with_logits F.hinge_embedding_loss F.huber_loss F.kl_div F.l1_loss
    F.margin_ranking_loss F.mse_loss F.poisson_nll_loss F.smooth_l1_loss F.soft_margin_loss
""")
def of_elements(func: Any, *tensors: Tensor, **options: Any) -> Tensor:
    reduction, name = _pop_reduction(options), func.__name__
    if name == "l1_loss" and options.get("weight") is not None:
        return _weighted_l1_loss(tensors[0], tensors[1], options["weight"], reduction)
    # Local shapes can match where the global ones do not, so let torch see those that it would refuse.
    require(not name.startswith("binary") or tensors[0].shape == tensors[1].shape)
    losses = pointwise(func, *tensors, **options, reduction="none")
    if reduction == "mean" and name == "mse_loss" and options.get("weight") is not None:
        return losses.sum() / options["weight"].sum()
    return _reduced(losses, reduction)


def _weighted_l1_loss(input: Tensor, target: Tensor, weight: Tensor, reduction: str) -> Tensor:
    if weight.shape != input.shape:
        raise ValueError(f"The loss's weight has shape {list(weight.shape)}, but its input has {list(input.shape)}.")
    losses = (input - target).abs() * weight
    return losses.sum() / weight.sum() if reduction == "mean" else _reduced(losses, reduction)


def _on_rows(func: Callable[..., Tensor], tensors: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Tensor]:
    """`func` on the local rows of `tensors`, which all have them in dim 0."""
    lead = first_sharded(*tensors)
    require(lead.row_dim == 0 and tensors[0].ndim > 1)
    local = [share(t, lead.rows, 0 if getattr(t, "ndim", 0) else None) for t in tensors]
    return lead, func(*local, **{name: share(value, lead.rows, None) for name, value in options.items()})


@rule("""
    F.cosine_embedding_loss F.multi_margin_loss F.multilabel_margin_loss F.multilabel_soft_margin_loss
    F.triplet_margin_loss
""")
def of_rows(func: Any, *tensors: Tensor, **options: Any) -> Tensor:
    reduction = _pop_reduction(options)
    require(getattr(options.get("weight"), "ndim", 0) < 2)
    lead, losses = _on_rows(func, tensors, options | {"reduction": "none"})
    return _reduced(lead.like(losses), reduction)


@rule("F.triplet_margin_with_distance_loss")
def triplet(func: Any, anchor: Tensor, positive: Tensor, negative: Tensor, **options: Any) -> Tensor:
    # The user's distance may look at other rows, so it gets the sharded tensors.
    distance = options["distance_function"] or torch.pairwise_distance
    far = distance(anchor, negative)
    far = torch.minimum(far, distance(positive, negative)) if options["swap"] else far
    return _reduced((distance(anchor, positive) - far + options["margin"]).clamp_min(0), options["reduction"])


@rule("F.gaussian_nll_loss")
def gaussian(func: Any, input: Tensor, target: Tensor, var: Any, **options: Any) -> Tensor:
    if isinstance(var, Tensor) and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    return of_elements(func, input, target, var, **options)


@rule("F.cross_entropy F.nll_loss")
def of_classes(func: Any, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    reduction = _pop_reduction(options)
    if reduction != "mean" or target.is_floating_point():
        lead, losses = _on_rows(func, (input, target), options | {"reduction": "none"})
        return _reduced(lead.like(losses), reduction)
    if _suits_torchs_mean(input, target, options):
        return _torchs_mean(func, sharded(input), target, options.get("ignore_index", -100))
    lead, loss, dtype = _local_sum(func, input, target, options)
    # The mean is over the class weights of the targets that are not ignored.
    labels, weight = share(target, lead.rows, 0), share(options.get("weight"), lead.rows, None)
    counted = labels != options.get("ignore_index", -100)
    count = counted.sum() if weight is None else (weight[labels * counted] * counted).sum(dtype=loss.dtype)
    if lead.rows.group.size > 1:
        loss, count = replicated_sum(torch.stack([loss, count.to(loss.dtype)]), lead.rows.group)
        count = count if weight is not None and weight.requires_grad else count.detach()
    if _is_zero_if_empty(lead):
        count = count.clamp(min=1) if weight is None else count.masked_fill(count == 0, 1)
    return (lead.executor.plain(loss) / lead.executor.plain(count)).to(dtype)


def _suits_torchs_mean(input: Tensor, target: Tensor, options: dict[str, Any]) -> bool:
    """Whether a lone rank's device has a plain loss. Counting its labels apart would cost four more launches."""
    if not isinstance(input, ShardedTensor) or input.device.type == "cpu":
        return False
    if input.rows.group.size > 1 or input.executor.recomputes or options.get("weight") is not None:
        return False
    if input.dtype.itemsize < 4 or torch.is_autocast_enabled(input.device.type) or options.get("label_smoothing"):
        return False
    return input.ndim == 2 and input.row_dim == 0 and target.shape == input.shape[:1] and target.dtype == torch.long


def _torchs_mean(func: Any, input: ShardedTensor, target: Tensor, ignore_index: int) -> Tensor:
    scores = input.executor.plain(share(input, input.rows, 0))
    if func is F.cross_entropy:
        scores = scores.log_softmax(1)
    labels = share(target, input.rows, 0)
    if _is_zero_if_empty(input):
        return _MeanOrZero.apply(scores, labels, ignore_index)
    return F.nll_loss(scores, labels, ignore_index=ignore_index)


class _MeanOrZero(Function):
    """`F.nll_loss`, which is zero if no label counts. So are all its derivatives."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
        loss, count = torch.ops.aten.nll_loss_forward(scores, labels, None, get_enum("mean"), ignore_index)
        ctx.save_for_backward(scores, labels, count)
        ctx.ignore_index = ignore_index
        return torch.ops.aten.threshold_backward(loss, count, 0)  # zero where the count is

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        scores, labels, count = ctx.saved_tensors
        reduction = "mean"
        if torch.is_grad_enabled():  # torch's second derivative is another mean, and so NaN over no labels.
            grad = grad / count.clamp(min=1)
            reduction = "sum"
        options = None, get_enum(reduction), ctx.ignore_index
        return torch.ops.aten.nll_loss_backward(grad, scores, labels, *options, count), None, None


def _local_sum(func: Any, input: Tensor, target: Tensor, options: dict[str, Any]) -> tuple[Any, Tensor, torch.dtype]:
    """The leading tensor, the sum of this rank's losses in at least float32, and the dtype that torch would give."""
    may_overflow = input.dtype == torch.float16 and not torch.is_autocast_enabled(input.device.type)
    lead, losses = _on_rows(func, (input, target), options | {"reduction": "none" if may_overflow else "sum"})
    wide = losses.to(torch.promote_types(losses.dtype, torch.float32))
    return lead, wide.sum() if may_overflow else wide, losses.dtype
