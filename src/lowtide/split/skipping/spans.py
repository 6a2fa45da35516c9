"""The CPU's fused attention a sample at a time, from its first live query to its last.

Of the keys, a sample takes the span that its mask shows to those queries. A GPU would be idle
between such calls, and cuDNN would build a graph for each length.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowtide.cost.estimate import multiplications
from lowtide.ir import Builder, Op, Operator, Program, TensorType, Value
from lowtide.ir.attention import masks
from lowtide.ir.attention.fused import BACKWARD_FOR_THE_CPU, FOR_THE_CPU
from lowtide.ir.live_rows import live_rows
from lowtide.ir.operators import Arguments, Trial
from lowtide.ir.registry import primitive
from lowtide.ir.ssa import in_dependency_order
from lowtide.passes.rewrite import rewrite
from lowtide.split.skipping import products

_MOST_SCORES = 0.85
"""For a greater share of the scores, one call on all samples is faster."""


class Span(NamedTuple):
    """The queries and keys of one sample that a call takes."""

    sample: slice
    queries: slice
    keys: slice

    @property
    def scores(self) -> int:
        return (self.queries.stop - self.queries.start) * (self.keys.stop - self.keys.start)

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.sample, :, self.queries]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.sample, :, self.keys]

    def of_mask(self, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else masks.part(mask[(None,) * (4 - mask.dim())], *self)


def _bounds(flags: Tensor, from_the_start: bool) -> slice | None:
    numbers = np.flatnonzero(flags.numpy()).tolist()
    return slice(0 if from_the_start else numbers[0], numbers[-1] + 1) if numbers else None


def _spans(flags: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> list[Span] | None:
    """Those of the samples with a live query that sees a key. None if they save too little."""
    (samples, heads, length, _), spans = key.shape, []
    for at, live in enumerate(flags):
        if not (queries := _bounds(live.any(0), is_causal)):  # The kernel counts from the first.
            continue
        end = min(queries.stop, length) if is_causal else length
        span = Span(slice(at, at + 1), queries, slice(0, end))
        if (bias := span.of_mask(mask)) is None:
            spans.append(span)
        elif keys := _bounds(bias.amax((0, 1, 2)).ne(-torch.inf).expand(end), is_causal):
            spans.append(span._replace(keys=keys))
    threads = torch.get_num_threads()  # The backward gives a thread whole key heads.
    apart = -(-heads // threads) * sum(span.scores for span in spans)
    together = -(-samples * heads // threads) * flags.shape[2] * length
    return spans if apart < _MOST_SCORES * together else None


def _facts(whole: Operator) -> dict[str, Any]:
    """It is costed as the `whole` kernel, whose own workspace is no larger for a span."""

    def more(args: Arguments) -> int:
        """One sample's results, and the scan of its mask."""
        samples, _, queries, _ = args["query"].type.shape
        scan = 16 * (queries + args["key"].type.shape[2])
        return sum(kind.nbytes for kind in args["types"]) // samples + scan

    def trial(args: Arguments) -> Trial:
        given = {slot: {**args, "dropout_p": 0.0}[slot] for slot in whole.slots}
        return Trial(whole, given, 1, more(args))

    return {"trial": trial, "more_workspace": more, "result_types": lambda types, **_: types}


@primitive(**_facts(FOR_THE_CPU), returned_slots=(None, None))
def attend_in_spans(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
    flags: Tensor,
    types: Sequence[TensorType],
) -> tuple[Tensor, Tensor]:
    """The output and each query's log-sum-exp. A query that is left out gives no key a weight."""

    def run(*operands: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return FOR_THE_CPU.kernel(*operands, 0.0, is_causal, attn_mask=mask, scale=scale)

    if (spans := _spans(flags, key, attn_mask, is_causal)) is None:
        return run(query, key, value, mask=attn_mask)
    out, sums = types[0].zeros(), types[1].empty().fill_(torch.inf)
    for span in spans:
        operands = span.of_queries(query), span.of_keys(key), span.of_keys(value)
        _copy(run(*operands, mask=span.of_mask(attn_mask)), map(span.of_queries, (out, sums)))
    return out, sums


@primitive(**_facts(BACKWARD_FOR_THE_CPU), returned_slots=(None, None, None))
def attend_backward_in_spans(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
    flags: Tensor,
    types: Sequence[TensorType],
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key and the value."""

    def run(*operands: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        return BACKWARD_FOR_THE_CPU.kernel(*operands, 0.0, is_causal, attn_mask=mask, scale=scale)

    if (spans := _spans(flags, key, attn_mask, is_causal)) is None:
        return run(grad_out, query, key, value, out, logsumexp, mask=attn_mask)
    of_query, *of_pair = (kind.zeros() for kind in types)
    for span in spans:
        operands = (
            *map(span.of_queries, (grad_out, query)),
            *map(span.of_keys, (key, value)),
            *map(span.of_queries, (out, logsumexp)),
        )
        parts = span.of_queries(of_query), *map(span.of_keys, of_pair)
        _copy(run(*operands, mask=span.of_mask(attn_mask)), parts)
    return of_query, *of_pair


def _copy(results: Sequence[Tensor], parts: Iterable[Tensor]) -> None:
    for result, part in zip(results, parts, strict=True):
        part.copy_(result)


_IN_SPANS = {FOR_THE_CPU: attend_in_spans, BACKWARD_FOR_THE_CPU: attend_backward_in_spans}


def gains_from_spans(op: Op) -> bool:
    """Whether `op` is such attention, on several samples that are each worth a call.

    In half precision the kernel packs its keys at some sizes only, so a span may need more memory.
    """
    if op.operator not in _IN_SPANS or (query := op.args["query"].type).is_narrow:
        return False
    samples, lengths = query.shape[0], (query.shape[2], op.args["key"].type.shape[2])
    return samples > 1 and products.is_large(multiplications(op) // samples, lengths)


def skip_dead_queries(program: Program) -> Program:
    """Have attention run in spans, where its output or the gradient of that has a mark."""
    marks = [op for op in program.ops if op.operator is live_rows]
    if not (marks and any(map(gains_from_spans, program.ops))):
        return program
    flags = _flags_by_first_result(program, marks)

    def in_spans(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not (gains_from_spans(op) and (own := flags.get(op.defined[0]))):
            return None
        target, types = _IN_SPANS[op.operator], tuple(value.type for value in op.defined)
        args = {**op.operator.complete(op.args), "flags": own, "types": types}
        builder.ops.append(op.replace(target, {slot: args[slot] for slot in target.slots}))
        return op.defined

    skipped = rewrite(program, in_spans)
    return skipped.with_ops(in_dependency_order(skipped.ops))


def _flags_by_first_result(program: Program, marks: Sequence[Op]) -> dict[Value, Value]:
    """The live queries of attention. A forward has them only if all its readers have the same."""
    after = {op.defined[0]: op.args["flags"] for op in marks}
    before = {op.args["rows"]: op.args["flags"] for op in marks}
    readers = Counter((op.args["rows"], op.args["flags"]) for op in marks)
    found, uses = {}, program.use_counts()
    for op in reversed(program.ops):
        if own := op.operator is BACKWARD_FOR_THE_CPU and after.get(op.args["grad_out"]):
            found[op.defined[0]] = own
            readers.update((op.args[slot], own) for slot in ("out", "logsumexp"))
        own = op.operator is FOR_THE_CPU and before.get(op.defined[0])
        if own and all(readers[value, own] == uses[value] for value in op.defined):
            found[op.defined[0]] = own
    return found
