"""Steps that differ only in their numbers, and the code that serves them all."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lowtide.compiler.budget import Limits
from lowtide.compiler.costs import Measured
from lowtide.compiler.executable import Executable, OrderCode, lower
from lowtide.compiler.families.graphs import GraphResizer
from lowtide.compiler.families.kernels import FamilyKernels
from lowtide.compiler.families.monomials import NoFit
from lowtide.compiler.families.prediction import Predictor
from lowtide.compiler.families.sample import Sample, activation_bytes
from lowtide.compiler.memory_model import Candidate
from lowtide.compiler.search import MOST_GROWTH, Fit
from lowtide.compiler.spec import StepSpec
from lowtide.fuse.kernels import Kernel
from lowtide.ir import Op
from lowtide.ir.outline import Outline, all_ops
from lowtide.lower import StepGraph
from lowtide.lower.parameters import CodeParameters
from lowtide.planner import Schedule
from lowtide.planner.transfers import spilled_bytes
from lowtide.split import WHOLE
from lowtide.split.recipe import Piece

_log = logging.getLogger("lowtide")
_MOST_SAMPLES, _MOST_SOURCES = 6, 4
_WRITING_SECONDS_PER_NODE = 6e-5


class _Resized(NamedTuple):
    """A family's program at one size."""

    ops: list[Op]
    """One of each class."""
    pieces: list[Piece]
    graph: StepGraph


class Family:
    """Samples that are alike. It keeps the program of the last, which is the base."""

    def __init__(
        self,
        key: Hashable,
        samples: Sequence[Sample],
        fit: Fit[Candidate],
        orders: Sequence[np.ndarray],
        find_nan: bool,
    ) -> None:
        self.key, self.samples, self._fit, self._find_nan = key, list(samples), fit, find_nan
        (self._base,) = fit.chosen
        self.is_split = self._base.variant.strategy.split != WHOLE
        self._predictor = _fitted(self.samples)
        self._bytes = [activation_bytes(sample.forward) for sample in self.samples]
        self._sources: dict[bytes, tuple[np.ndarray, OrderCode]] = {}
        self._lost_seconds = 0.0
        """How much slower steps have been for want of code for a better order."""
        if not self._predictor:
            return
        graph, storage, table = self._base.graph, self._base.variant.storage, self._predictor.table
        class_of = dict(zip(all_ops(storage.program), table.classes.tolist()))
        self._graphs = GraphResizer(storage, graph, class_of)
        self._parameters = CodeParameters(class_of, table.models)
        calls = {class_of[op]: op for op in storage.nodes if isinstance(op.operator.kernel, Kernel)}
        self._kernels = FamilyKernels(self.samples[-1].regions, table, calls)
        ladder = [self._base.schedule, Schedule.plain(graph)]
        ladder += [Schedule.of(graph, order) for order in orders]
        self._ladder = sorted(ladder, key=lambda schedule: schedule.cost)

    def lower_base(self, spec: StepSpec, limits: Limits) -> Executable:
        if not self._predictor:
            return lower(spec, self._fit, limits, self._find_nan)
        ops = self._kernels.of_base(self._predictor.table.models[-1])
        base = _Resized(ops, self.samples[-1].pieces, self._base.graph)
        return self._executable(spec, base, self._base.schedule, limits, self._fit.plain_peak)

    def serve(
        self, spec: StepSpec, inputs: Sequence[Tensor], limits: Limits, costs: Measured
    ) -> Executable:
        """The executable for another size. Raises `NoFit`."""
        if not self._predictor:
            raise NoFit("there is only one sample")
        forward = spec.trace.outline
        plain_peak = self._suited_plain_peak(forward, limits.room)
        ops, pieces = self._predictor.at(forward)
        ops = self._kernels.at(ops)
        room = limits.measuring_room(self._base.variant.storage.device)
        graph = self._graphs.at(ops, inputs, costs, room)
        schedule = self._schedule(graph, limits)
        return self._executable(spec, _Resized(ops, pieces, graph), schedule, limits, plain_peak)

    def _suited_plain_peak(self, forward: Outline, room: int | None) -> int:
        """The likely peak with nothing split or recomputed, if the strategy suits this size."""
        size = activation_bytes(forward)
        plain_peak = self._fit.plain_peak * size // self._bytes[-1]
        if room is not None and plain_peak <= room:
            spills = spilled_bytes(self._base.graph, self._base.schedule.transfers)
            if self.is_split or self._base.variant.strategy.compact or spills:
                raise NoFit("the step needs no split at this size")
        elif size > MOST_GROWTH * max(self._bytes):
            raise NoFit("the step has grown too much for its split")
        return plain_peak

    def _schedule(self, graph: StepGraph, limits: Limits) -> Schedule:
        """The fastest order with code that fits, unless writing code for a faster one has paid."""
        if self._base.schedule.transfers:
            moved = self._base.schedule.on(graph)
            spills = spilled_bytes(graph, moved.transfers).items()
            if not limits.allow(moved.peak) or any(size > route.room for route, size in spills):
                raise NoFit("the known transfers do not fit the budget")
            return moved
        if limits.room is None:
            lowest = Schedule.of(graph, self._base.schedule.order)
            if not limits.allow(lowest.peak):
                raise NoFit("the lowest known order does not fit the device")
            return lowest
        written = [order for order, _ in self._sources.values()]
        written.sort(key=lambda order: graph.cost[order].sum())
        best = _first_that_fits(graph, written, limits)
        faster = [rung.order for rung in self._ladder]
        if best:
            scale = best.peak / max(self._base_peak(best.order), 1)
            faster = [rung.order for rung in self._ladder if rung.peak * scale <= limits.room]
            faster = [order for order in faster if graph.cost[order].sum() < best.cost]
            self._lost_seconds += best.cost - graph.cost[faster[0]].sum() if faster else 0
            if self._lost_seconds < _WRITING_SECONDS_PER_NODE * len(graph):
                return best
            self._lost_seconds = 0.0
        if found := _first_that_fits(graph, faster, limits) or best:
            return found
        raise NoFit("no known order fits the budget")

    def _base_peak(self, order: np.ndarray) -> int:
        return next(rung.peak for rung in self._ladder if np.array_equal(rung.order, order))

    def _executable(
        self, spec: StepSpec, resized: _Resized, schedule: Schedule, limits: Limits, plain_peak: int
    ) -> Executable:
        key, base = schedule.order.tobytes(), self._base
        _, source = self._sources.pop(key, (None, None))
        if source is None:
            in_order = replace(base, schedule=schedule)
            source = OrderCode.of(spec, in_order, limits, self._find_nan, self._parameters)
        self._sources[key] = (schedule.order, source)
        if len(self._sources) > _MOST_SOURCES:
            del self._sources[next(iter(self._sources))]
        chosen = Candidate(base.variant._replace(pieces=resized.pieces), resized.graph, schedule)
        fit = Fit([chosen], self._fit.decision, plain_peak)
        return source.executable(spec, fit, limits, self._parameters.at(resized.ops))


def _fitted(samples: list[Sample]) -> Predictor | None:
    """A fit to as many of the latest samples as have one. Drops the others."""
    while len(samples) > 1:
        try:
            return Predictor(samples)
        except NoFit as reason:
            _log.debug("sizes do not carry over, as %s", reason)
            del samples[0]
    return None


def _first_that_fits(
    graph: StepGraph, orders: Sequence[np.ndarray], limits: Limits
) -> Schedule | None:
    schedules = (Schedule.of(graph, order) for order in orders)
    return next((schedule for schedule in schedules if limits.allow(schedule.peak)), None)


class Families:
    """The families of one compiler, from the one used last."""

    def __init__(self, costs: Measured, find_nan: bool, capacity: int) -> None:
        self._costs, self._find_nan, self._capacity = costs, find_nan, capacity
        self._families: list[Family] = []

    def serve(
        self, key: Hashable, spec: StepSpec, inputs: Sequence[Tensor], limits: Limits
    ) -> Executable | None:
        """An executable from a family with this `key`, if one has a fit for the spec's sizes."""
        for family in [family for family in self._families if family.key == key]:
            try:
                executable = family.serve(spec, inputs, limits, self._costs)
            except NoFit as reason:
                _log.debug("an earlier size does not serve this one, as %s", reason)
            else:
                self._put_first(family, family)
                return executable
        return None

    def lower(
        self,
        key: Hashable,
        spec: StepSpec,
        fit: Fit[Candidate],
        orders: Sequence[np.ndarray],
        limits: Limits,
    ) -> Executable:
        """Lower what a search has found, and learn from it. `orders` suit its graph too."""
        sample = Sample.of(spec.trace.outline, fit.chosen[0].variant)
        own = (family for family in self._families if family.key == key)
        old = next((relative for relative in own if sample.is_alike(relative.samples[-1])), None)
        samples = [*(old.samples if old else ()), sample][-_MOST_SAMPLES:]
        self._put_first(family := Family(key, samples, fit, orders, self._find_nan), old)
        return family.lower_base(spec, limits)

    def _put_first(self, family: Family, replaced: Family | None) -> None:
        others = [family for family in self._families if family is not replaced]
        self._families = [family, *others][: self._capacity]
