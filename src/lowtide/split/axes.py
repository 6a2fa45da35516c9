"""Declares the axes along which each operator can be split. An operator without a fact has none.

As in `einsum`, a fact labels the axes of the operands and results. Splitting all axes with one
label gives the matching pieces of the results. An axis labelled None cannot be split.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from lowtide.ir import Op, Operator, Value, operator, primitives
from lowtide.ir.facts import MEAN, NO_REDUCTION, SUM
from lowtide.ir.operators import RNG
from lowtide.passes.bits import unpack_bits

Labels = tuple[Hashable, ...]


class Axes(NamedTuple):
    """A label for each axis of an op's operands and results."""

    operands: Sequence[Labels]
    results: Sequence[Labels]
    reduction: int | None = None
    """How the pieces of a result without the split label combine: `SUM`, or a weighted `MEAN`."""


Fact = Callable[[Op], Axes | None]
_FACTS: dict[Operator, Fact] = {}

RESHAPES = frozenset(
    operator(f"aten.{name}")
    for name in ("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
)
"""Operators that keep the order of the elements. Their cuts follow from the shapes alone."""
_ELEMENTWISE_DRAWS = {
    *("bernoulli", "bernoulli_", "native_dropout", "uniform_", "normal_", "exponential_"),
    *("random_", "rand", "randn", "randint", "rand_like", "randn_like", "randint_like"),
}


def is_reshape(op: Op) -> bool:
    if op.operator is primitives.window:  # Kernels use one to restride axes of length one.
        return not op.args["offset"] and op.operands[0].type.same_layout(op.defined[0].type)
    return op.operator in RESHAPES


def axes_of(op: Op) -> Axes | None:
    if RNG in op.args:
        return _drawn(op)
    fact = _FACTS.get(op.operator, _elementwise if op.operator.pointwise else None)
    return fact(op) if fact else None


def _drawn(op: Op) -> Axes | None:
    """The axes of a random op, whose last operand and last result are the generator's state."""
    args = {slot: arg for slot, arg in op.args.items() if slot != RNG}
    is_alike = op.operator.name.split(".")[1] in _ELEMENTWISE_DRAWS
    fact = _elementwise if is_alike else _FACTS.get(op.operator)
    axes = fact and fact(Op(op.operator, args, op.results[:-1]))
    return axes and Axes([*axes.operands, (None,)], [*axes.results, (None,)], axes.reduction)


def axis_fact(names: str, *others: Operator) -> Callable[[Fact], Fact]:
    def declare(fact: Fact) -> Fact:
        _FACTS.update(
            dict.fromkeys([*(operator(f"aten.{n}") for n in names.split()), *others], fact)
        )
        return fact

    return declare


_fact = axis_fact
"""An alias that code written for earlier releases imports."""


def _rank(value: Value) -> int:
    return len(value.type.shape)


def _leading(value: Value, count: int) -> Labels:
    return tuple(i if i < count else None for i in range(_rank(value)))


def _broadcast(value: Value, shape: Sequence[int], labels: Labels) -> Labels:
    skipped = len(shape) - _rank(value)
    pairs = zip(value.type.shape, shape[skipped:], labels[skipped:])
    return tuple(label if n == whole else None for n, whole, label in pairs)


def _dims(op: Op, slot: str, rank: int) -> set[int]:
    given: Any = op.args.get(slot, op.operator.defaults.get(slot))
    if given is None or given == () or given == []:
        return set(range(rank))
    return {dim % max(rank, 1) for dim in ([given] if isinstance(given, int) else given)}


def _without(rank: int, dims: set[int]) -> Labels:
    return tuple(None if i in dims else i for i in range(rank))


@axis_fact(
    "alias detach clone _to_copy copy_ fill_.Scalar fill_.Tensor zero_ expand where.self "
    "masked_fill.Scalar masked_fill_.Scalar masked_fill.Tensor masked_fill_.Tensor "
    "empty_like zeros_like ones_like full_like",
    primitives.graft,
)
def _elementwise(op: Op) -> Axes:
    shape = op.defined[0].type.shape
    labels = tuple(range(len(shape)))
    return Axes([_broadcast(v, shape, labels) for v in op.operands], [labels] * len(op.defined))


@axis_fact("full zeros ones new_full new_zeros new_ones")
def _filled(op: Op) -> Axes:
    return Axes([_leading(v, 0) for v in op.operands], [tuple(range(_rank(op.defined[0])))])


@axis_fact("t transpose.int permute")
def _permuted(op: Op) -> Axes:
    rank = _rank(op.defined[0])
    order = [dim % rank for dim in op.args.get("dims", range(rank))]
    if "dims" not in op.args and rank > 1:
        first, second = op.args.get("dim0", 0), op.args.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Axes([tuple(range(rank))], [tuple(order)])


@axis_fact(
    "slice.Tensor split.Tensor split_with_sizes unsafe_split.Tensor cat cumsum _softmax "
    "_safe_softmax _log_softmax glu topk sort gather"
)
def _along_one_axis(op: Op) -> Axes | None:
    shape = op.defined[0].type.shape
    labels = _without(len(shape), _dims(op, "dim", len(shape)))
    # `cat` skips an empty vector, which is what a key-value cache starts as.
    joined = [value for value in op.operands if value.type.shape != (0,)]
    for value in joined:
        sizes = zip(value.type.shape, shape, labels)
        if _rank(value) != len(shape) or any(a != b for a, b, label in sizes if label is not None):
            return None
    return Axes(
        [labels if v in joined else (None,) for v in op.operands], [labels] * len(op.defined)
    )


@axis_fact("", primitives.window, primitives.scatter)
def _within_rows(op: Op) -> Axes | None:
    """A strided read or write, as of an RNN cell's gates, splits by rows if it stays in each."""
    base, stride = op.args["base"].type, op.args["stride"]
    shape = (op.args.get("source") or op.defined[0]).type.shape
    if not (
        shape
        and base.is_contiguous
        and (shape[0], stride[0]) == (*base.shape[:1], *base.strides[:1])
    ):
        return None
    if op.args["offset"] + sum((n - 1) * s for n, s in zip(shape[1:], stride[1:])) >= stride[0]:
        return None
    return Axes([_leading(value, 1) for value in op.operands], [_leading(op.defined[0], 1)])


@axis_fact("flip roll")
def _along_some_axes(op: Op) -> Axes:
    rank = _rank(op.defined[0])
    labels = _without(rank, _dims(op, "dims", rank))
    return Axes([labels], [labels])


@axis_fact("index_select")
def _index_select(op: Op) -> Axes:
    rank = _rank(op.defined[0])
    labels = _without(rank, _dims(op, "dim", rank))
    return Axes([labels, _leading(op.args["index"], 0)], [labels])


@axis_fact("select.int unbind.int stack")
def _one_axis_more_or_less(op: Op) -> Axes:
    rank = max(_rank(op.operands[0]), _rank(op.defined[0]))
    full = _without(rank, _dims(op, "dim", rank))
    short = tuple(label for label in full if label is not None)
    before, after = (full, short) if _rank(op.operands[0]) == rank else (short, full)
    return Axes([before] * len(op.operands), [after] * len(op.defined))


@axis_fact("constant_pad_nd")
def _padded(op: Op) -> Axes:
    rank, pad = _rank(op.defined[0]), op.args["pad"]
    labels = _without(rank, {rank - 1 - i // 2 for i, width in enumerate(pad) if width})
    return Axes([labels], [labels])


def _reduced(op: Op, reduction: int | None) -> Axes:
    rank = _rank(op.operands[0])
    dims = _dims(op, "dim", rank)
    kept = _without(rank, dims)
    result = kept if op.args.get("keepdim") else tuple(i for i in kept if i is not None)
    return Axes([tuple(range(rank)) if reduction else kept], [result] * len(op.defined), reduction)


axis_fact("sum sum.dim_IntList")(lambda op: _reduced(op, SUM))
axis_fact("mean mean.dim")(lambda op: _reduced(op, MEAN))
axis_fact(
    "amax amin max.dim min.dim argmax argmin any.dim all.dim logsumexp var.correction "
    "std.correction var_mean.correction linalg_vector_norm"
)(lambda op: _reduced(op, None))


@axis_fact("mm bmm addmm baddbmm")
def _product(op: Op) -> Axes:
    *addend, left, _ = op.operands
    batch = ("batch",) * (_rank(left) - 2)
    result, inner = (*batch, "row", "column"), None if addend else "inner"
    added = [_broadcast(value, op.defined[0].type.shape, result) for value in addend]
    return Axes([*added, (*batch, "row", inner), (*batch, inner, "column")], [result], SUM)


@axis_fact("embedding")
def _embedding(op: Op) -> Axes | None:
    if op.arg("sparse") or op.arg("scale_grad_by_freq"):
        return None
    labels = tuple(range(_rank(op.args["indices"])))
    return Axes([(None, None), labels], [(*labels, None)])


def _sample_by_sample(op: Op, count: int) -> Axes:
    """The axes of an op that splits along its first `count` axes. Later operands are weights."""
    first, *weights = op.operands
    operands = [_leading(first, count), *(_leading(weight, 0) for weight in weights)]
    return Axes(operands, [_leading(result, count) for result in op.defined])


axis_fact("convolution native_group_norm")(lambda op: _sample_by_sample(op, 1))
axis_fact("native_layer_norm _fused_rms_norm")(
    lambda op: _sample_by_sample(op, _rank(op.operands[0]) - len(op.args["normalized_shape"]))
)
axis_fact("", unpack_bits)(lambda op: _sample_by_sample(op, _rank(op.operands[0]) - 1))
axis_fact("upsample_nearest1d upsample_linear1d reflection_pad1d replication_pad1d")(
    lambda op: _sample_by_sample(op, _rank(op.operands[0]) - 1)
)
axis_fact(
    "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d tril triu "
    "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d reflection_pad2d replication_pad2d"
)(lambda op: _sample_by_sample(op, _rank(op.operands[0]) - 2))
axis_fact(
    "max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d upsample_nearest3d "
    "upsample_trilinear3d reflection_pad3d replication_pad3d"
)(lambda op: _sample_by_sample(op, _rank(op.operands[0]) - 3))


@axis_fact("native_batch_norm cudnn_batch_norm miopen_batch_norm")
def _batch_norm(op: Op) -> Axes | None:
    if op.args["training"]:
        return None
    normal, *statistics = op.defined
    results = [_leading(normal, 1), *(_leading(value, 0) for value in statistics)]
    return _sample_by_sample(op, 1)._replace(results=results)


@axis_fact(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
def _attention(op: Op) -> Axes:
    query, masks = op.args["query"], op.operands[3:]
    # Other kernels pad their statistics along the queries, and a causal mask counts them.
    by_query = op.operator.name.endswith("_for_cpu") and not op.args.get("is_causal")
    heads, labels = _leading(query, 2), _leading(query, 2 + by_query)
    scores = (*query.type.shape[:3], op.args["key"].type.shape[2])
    results = [_leading(value, 2 + by_query if i < 2 else 0) for i, value in enumerate(op.defined)]
    return Axes([labels, heads, heads, *(_broadcast(m, scores, labels) for m in masks)], results)


@axis_fact("nll_loss_forward nll_loss2d_forward")
def _picked_loss(op: Op) -> Axes | None:
    """A mean NLL loss cannot be split: its divisor, the label count, differs between pieces."""
    if op.args["reduction"] == MEAN or _rank(op.operands[0]) < 2:
        return None
    target = tuple(range(_rank(op.args["target"])))
    operands = [(0, None, *target[1:]), target, (None,)][: len(op.operands)]
    if op.args["reduction"] == NO_REDUCTION:
        return Axes(operands, [target, ()])
    return Axes(operands, [(), ()], SUM)


@axis_fact(
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
def _elementwise_loss(op: Op) -> Axes | None:
    shape = op.operands[0].type.shape
    if op.args["target"].type.shape != shape:
        return None
    labels, reduction = tuple(range(len(shape))), op.arg("reduction")
    operands = [_broadcast(value, shape, labels) for value in op.operands]
    return Axes(operands, [() if reduction else labels], reduction or None)
