"""Decides for each distinct op whether its cost is looked up, measured or estimated."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowtide.cost import foreign, store
from lowtide.cost.estimate import (
    CALL_SECONDS,
    LAUNCH_SECONDS,
    Cost,
    estimate,
    likely,
    typed_result_bytes,
    work_seconds,
)
from lowtide.cost.measure import MOST_TIMINGS, Meter, measure, measuring_bytes
from lowtide.cost.shrinking import shrunk
from lowtide.ir import Builder, Op, TensorType, Value
from lowtide.ir.in_place import overwritable_slots, piece_workspace
from lowtide.ir.metering import unprofiled
from lowtide.ir.operators import RNG, Work
from lowtide.ir.placement import device_of
from lowtide.ir.registry import is_foreign
from lowtide.support.caching import BoundedCache
from lowtide.target import Rates, Target

_log = logging.getLogger("lowtide")
_lock = threading.Lock()

_SCALAR_BYTES = 64
"""A workspace up to this size holds only wrapped scalars, so it does not grow with the op."""
_FARTHEST_SCALING = 16


class _Table:
    def __init__(self, path: Path) -> None:
        self.measured: BoundedCache[Cost] = BoundedCache(store.MOST_ENTRIES)
        for key, cost in store.load(path).items():
            self.measured.put(key, cost)
        self.by_pattern: BoundedCache[tuple[float, Cost]] = BoundedCache(store.MOST_ENTRIES)
        """Of ops that differ only in size, the largest's work and cost, less `piece_workspace`."""

    def learn(self, op: Op, cost: Cost) -> None:
        if cost.workspace and any(_could_pass_for_a_scalar(value.type) for value in op.operands):
            return
        pattern, work = _describe(op, _layout), work_seconds(op)
        largest = self.by_pattern.get(pattern)
        if not largest or largest[0] < work:
            fixed = max(cost.workspace - piece_workspace(op), 0)
            self.by_pattern.put(pattern, (work, cost._replace(workspace=fixed)))

    def timed(self, op: Op, cost: Cost) -> Cost:
        """`cost` with a time that is scaled from another size, or else estimated."""
        work, sibling = self.by_pattern.get(_describe(op, _layout)) or (0, cost)
        seconds = sibling.seconds * work_seconds(op) / work if work else likely(op).seconds
        return cost._replace(seconds=seconds, seconds_in_place=seconds)

    def scaled(self, op: Op) -> Cost | None:
        """The cost of `op` scaled from the same op at another size, or None if that is unsafe."""
        if not _copies_by_layout_alone(op):
            return None
        if not (sibling := self.by_pattern.get(_describe(op, _layout))):
            return None
        work, cost = sibling
        ratio = work_seconds(op) / max(work, 1e-12)
        if cost.workspace > _SCALAR_BYTES or ratio > _FARTHEST_SCALING:
            return None
        seconds, in_place = (max(ratio * seconds, CALL_SECONDS) for seconds in cost[:2])
        return Cost(seconds, in_place, cost.workspace + piece_workspace(op), typed_result_bytes(op))


def _could_pass_for_a_scalar(kind: TensorType) -> bool:
    return kind.numel > 1 and kind.nbytes <= _SCALAR_BYTES


def _copies_by_layout_alone(op: Op) -> bool:
    """Whether the op's kernel, if it needs no workspace at one size, needs none at any.

    BLAS takes any factor with a unit stride whose rows lie apart. A small product of others goes
    without BLAS, and a large one copies them. A large matrix is transposed through a buffer.
    In half precision, only an accelerator's BLAS has no scratch space that depends on the size.
    """
    if op.operator.work is Work.MATMUL:
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        narrowest = 2 if Rates.usual(device_of(op)).is_asynchronous else 4
        return precision in ("none", "ieee") and all(
            kind.dtype.itemsize >= narrowest and 1 in kind.strides[-2:] and not kind.overlaps
            for kind in (value.type for value in op.operands[-2:])
        )
    types = [value.type for value in (*op.data_operands, *op.defined)]
    is_transposed = (len(k.shape) == 2 and k.strides[0] == 1 < k.strides[1] for k in types)
    sorts_if_large = op.operator.name == "aten.embedding_dense_backward"  # On CUDA.
    return op.operator.work is Work.STREAM and not (sorts_if_large or any(is_transposed))


_table_at = lru_cache(maxsize=8)(_Table)


def op_costs(
    ops: Sequence[Op],
    target: Target,
    meters: Callable[[torch.device], Meter],
    room: float,
    resident: Callable[[Op], Mapping[Value, Tensor]],
    scales: bool = False,
) -> list[Cost]:
    """The cost of each op. No measurement takes more than `room` bytes for operands and results.

    `resident` returns an op's operands that are already in memory. With `scales`, costs measured
    at other sizes are scaled where that is safe.
    """
    given = set(ops)

    def at_hand(op: Op) -> Mapping[Value, Tensor]:
        return resident(op) if op in given else {}

    return _through_trials(ops, lambda own: _costs(own, target, meters, room, at_hand, scales))


def _through_trials(ops: Sequence[Op], price: Callable[[list[Op]], list[Cost]]) -> list[Cost]:
    """The costs of `ops`, where `price` is asked for their trials, if they have any."""
    distinct = {op.signature: op for op in ops}
    trials = {key: trial for key, op in distinct.items() if (trial := op.operator.trial(op.args))}
    small = {key: Builder().append(t.operator, t.args) for key, t in trials.items()}
    costs = dict(zip(distinct, price([*(distinct | small).values()])))
    for key, (*_, parts, more) in trials.items():
        seconds, workspace = parts * costs[key].seconds, costs[key].workspace + more
        costs[key] = Cost(seconds, seconds, workspace, typed_result_bytes(distinct[key]))
    return [costs[op.signature] for op in ops]


def _costs(
    ops: Sequence[Op],
    target: Target,
    meters: Callable[[torch.device], Meter],
    room: float,
    resident: Callable[[Op], Mapping[Value, Tensor]],
    scales: bool,
) -> list[Cost]:
    distinct = {op.signature: op for op in ops}
    costs: dict[Hashable, Cost] = {}
    unmeasured: dict[str, list[Op]] = {}
    path = store.path_for(target)
    with _lock:
        table = _table_at(path)
        for signature, op in distinct.items():
            if op.operator.effect or op.operator.streams or op.operator.work is Work.NONE:
                costs[signature] = estimate(op)
            elif is_foreign(op.operator):
                costs[signature] = foreign.cost_of(op)
            elif cost := table.measured.get(key := _describe(op, _spelled)):
                costs[signature] = cost
                table.learn(op, cost)
            elif scales and (cost := table.scaled(op)):
                costs[signature] = cost
            else:
                unmeasured.setdefault(key, []).append(op)
        if unmeasured:
            samples = {key: alike[0] for key, alike in unmeasured.items()}
            new = _measure_all(samples, target, meters, room, resident, scales)
            for key, alike in unmeasured.items():
                if key in new:
                    new[key] = new[key] if new[key].seconds else table.timed(alike[0], new[key])
                    table.learn(alike[0], table.measured.put(key, new[key]))
                costs |= {op.signature: new.get(key) or estimate(op) for op in alike}
            if new and not scales:
                store.add(path, new)
    if target.rates.is_asynchronous:
        costs = {signature: _with_launch(cost) for signature, cost in costs.items()}
    return [costs[op.signature] for op in ops]


def extrapolated_costs(
    ops: Sequence[Op],
    target: Target,
    meters: Callable[[torch.device], Meter],
    room: float,
    for_dummies: Callable[[Op], int],
) -> list[Cost]:
    """`op_costs`, with workspaces scaled up from small ops where `room` is too little.

    They say what budget to try, and no plan may rest on them. That budget must have room to measure
    the op, which takes `for_dummies` bytes more than to run it, as inputs of integers get dummies.
    """

    def best_known(op: Op) -> tuple[Cost, bool]:
        (cost,) = op_costs([op], target, meters, room, lambda op: {})
        return cost, cost.workspace != estimate(op).workspace

    @cache
    def workspace_of(key: Hashable) -> int | None:
        op = distinct[key]
        is_measurable = not (op.operator.effect or op.operator.streams or is_foreign(op.operator))
        small = shrunk(op, room / 4) if is_measurable else None
        if not small or small[1] == 1:
            return None
        sample, is_measured = best_known(small[0])
        fixed = max(sample.workspace - piece_workspace(small[0]), 0)
        growing = math.ceil(fixed * small[1]) if fixed > _SCALAR_BYTES else fixed
        return growing + piece_workspace(op) if is_measured else None

    def cost_of(op: Op) -> Cost:
        cost, is_measured = known[op.signature]
        if is_measured or (workspace := workspace_of(op.signature)) is None:
            return cost
        return cost._replace(workspace=max(workspace, min(for_dummies(op), cost.workspace)))

    distinct = {op.signature: op for op in ops}
    known = {key: best_known(op) for key, op in distinct.items()}
    return [cost_of(op) for op in ops]


def _with_launch(cost: Cost) -> Cost:
    """On an accelerator, an op takes as long as its kernel or its launch, whichever is longer."""
    return Cost(max(cost.seconds, LAUNCH_SECONDS), max(cost[1], LAUNCH_SECONDS), *cost[2:])


def known_costs(ops: Sequence[Op], target: Target) -> list[Cost]:
    """Measured costs where there are any, and best guesses elsewhere. It runs no kernel."""
    with _lock:
        measured = _table_at(store.path_for(target)).measured
    return _through_trials(
        ops, lambda own: [measured.get(_describe(op, _spelled)) or likely(op) for op in own]
    )


def _measure_all(
    ops: dict[str, Op],
    target: Target,
    meters: Callable[[torch.device], Meter],
    room: float,
    resident: Callable[[Op], Mapping[Value, Tensor]],
    scales: bool,
) -> dict[str, Cost]:
    # In the middle of training, a timing would leave an accelerator's queue empty.
    timings = int(not target.rates.is_asynchronous) if scales else MOST_TIMINGS

    def attempt(op: Op) -> Cost | None:
        if any(value.type.is_sparse for value in (*op.operands, *op.defined)):
            return None
        at_hand, meter = resident(op), meters(device_of(op))
        excess = meter.measuring_excess(op, measuring_bytes(op, at_hand), room)
        if excess > max((op.args[slot].type.nbytes for slot in overwritable_slots(op)), default=0):
            return None
        if timings:  # Blocks of so many sizes would add up to more than the budget.
            meter.release_cached()
        failures = meter.failed_allocations()
        try:
            cost = measure(op, meter, at_hand, only_in_place=excess > 0, timings=timings)
        except Exception as error:  # Dummy operands are not valid for every kernel.
            _log.debug("estimating the cost of %s: %s", op.operator.name, error)
            return None
        if meter.failed_allocations() > failures:  # cuDNN goes on with a smaller workspace.
            return None
        return cost._replace(
            workspace=cost.workspace + op.operator.more_workspace(op.args),
            result_bytes=tuple(map(max, cost.result_bytes, typed_result_bytes(op))),
        )

    with meters(target.device).kernel_context(), meters(target.device).while_measuring():
        costs = unprofiled(lambda: {key: attempt(op) for key, op in ops.items()}, target.device)
    return {key: cost for key, cost in costs.items() if cost}


_spelled = lru_cache(maxsize=1024)(TensorType.__str__)


@lru_cache(maxsize=1024)
def _layout(type: TensorType) -> str:
    """All that a kernel could branch on, other than sizes."""
    order = sorted(range(len(type.shape)), key=type.strides.__getitem__)
    axes = [(i, min(type.shape[i], 2), min(type.strides[i], 2)) for i in order]
    return f"{type[2:]} {axes} {type.is_dense} {type.overlaps}"


def _describe(op: Op, spell: Callable[[TensorType], str]) -> str:
    """The cache key of `op`. It omits data scalars, so changing one needs no new measurement.

    Other floats, such as a norm's order, may choose the kernel.
    """
    is_power = op.operator.name.startswith("aten.pow")
    takes_data = (op.operator.work is Work.STREAM or RNG in op.args) and not is_power
    omits_integers = (spell is _layout or op.operator.pointwise) and not is_power

    def term(arg: Any) -> str:
        if type(arg) is Value:
            return spell(arg.type)
        if type(arg) is tuple:
            return f"[{','.join(map(term, arg))}]"
        is_omitted = (type(arg) is float and takes_data) or (type(arg) is int and omits_integers)
        return type(arg).__name__ if is_omitted else repr(arg)

    # Attention runs other kernels with dropout than without.
    terms = (f"{k}={bool(v) if k == 'dropout_p' else term(v)}" for k, v in op.args.items())
    return f"{op.operator.name}({', '.join(terms)})"
