"""Joins terms that one kernel can compute: the stages of a row pass, a bias and its weight, and two weights."""

from collections.abc import Collection
from dataclasses import replace

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.capture import NOTHING
from lightning_scalegnn.lazy.kernels import PassStages
from lightning_scalegnn.lazy.terms import Term, TermGraph, given, rewritten


def fuse_rows(graph: TermGraph) -> TermGraph:
    # On edges a bias joins its weight first, since `edges.py` can move that pair across a gather or a sum.
    graph = rewritten(graph, lambda term: _bias_into_linear(term) if term.is_chunked else term)
    graph = rewritten(graph, _joined_stages)
    return rewritten(graph, _bias_into_linear)


def move_biases_from_sums(graph: TermGraph) -> TermGraph:
    """Give a linear layer the bias that only a sum follows. That pass then has no launch in backward."""

    def moved(term: Term) -> Term:
        if not has_stages(term, "residual"):
            return term
        return replace(term, rows=tuple(_bias_into_linear(row) if row.is_private else row for row in term.rows))

    return rewritten(graph, moved)


def has_stages(term: Term, *names: str) -> bool:
    """Whether it is a row pass of just these."""
    return term.op is ops.ROW_PASS and term.attrs.names == names


def _bias_into_linear(term: Term) -> Term:
    if not has_stages(term, "bias"):
        return term
    (source,) = term.rows
    if source.op is not ops.LINEAR or not source.is_private or len(source.operands) > 1:
        return term
    return replace(term, op=ops.LINEAR, attrs=None, rows=source.rows, operands=source.operands + term.operands)


def _joined_stages(term: Term) -> Term:
    if term.op is not ops.ROW_PASS:
        return term
    rows = term.rows
    if has_stages(term, "residual") and _leads_into(rows[1], term):
        rows = rows[::-1]  # A sum commutes, so the pass continues whichever operand it can.
    source = rows[0]
    if not _leads_into(source, term):
        return term
    earlier: PassStages = source.attrs
    later: PassStages = term.attrs
    stages = PassStages(
        earlier.names + later.names,
        earlier.rows + later.rows[1:],
        earlier.operands + later.operands,
        earlier.settings + later.settings,
    )
    return replace(term, attrs=stages, rows=source.rows + rows[1:], operands=source.operands + term.operands)


def _leads_into(source: Term, term: Term) -> bool:
    if source.op is not ops.ROW_PASS or not source.is_private:
        return False
    return ops.STAGE_ORDER.index(source.attrs.names[-1]) < ops.STAGE_ORDER.index(term.attrs.names[0])


def merge_weights(graph: TermGraph, refused: Collection[int]) -> TermGraph:
    """Multiply the weights on both sides of a trimmed product first. That spares its sources a linear layer.

    It pays only if they far outnumber the targets. The slots of the terms for which they did not are `refused`.
    """
    return rewritten(graph, lambda term: term if term.slot in refused else _merged(term))


def _merged(outer: Term) -> Term:
    if outer.op is not ops.LINEAR or not outer.is_partial:
        return outer
    (product,) = outer.rows
    if product.op is not ops.PRODUCT or not product.is_private or not product.is_partial:
        return outer
    (inner,) = product.rows
    if inner.op is not ops.LINEAR or inner.is_owned or not inner.is_partial:
        return outer
    dtype = outer.dtype
    is_exact = dtype is not None and dtype == inner.dtype == product.dtype and dtype.itemsize >= 4
    if not is_exact or inner.records_grad != product.records_grad:
        return outer
    operands = product.operands + _weight_and_bias(inner) + _weight_and_bias(outer)
    return replace(outer, op=ops.MERGED_PRODUCT, attrs=dtype, rows=inner.rows, operands=operands)


def _weight_and_bias(linear: Term) -> tuple[Term, ...]:
    return linear.operands if len(linear.operands) == 2 else (*linear.operands, given(NOTHING))
