"""Follows the batch axis through a forward, to prove that micro-batches give the same result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from lowtide.autodiff.templates import registered_rules
from lowtide.ir import Op, Program, Value, primitives
from lowtide.ir.operators import RNG
from lowtide.split.analysis import Cut, Demands, OpCuts, cut_rule, follow


class _Coupling(Exception):
    pass


class BatchAxis:
    """Sorts ops into those on a micro-batch (`members`), the whole batch, or a total over it.

    `hints` are the arguments' likely cuts. They affect what is tried, never what is accepted.
    """

    def __init__(
        self, program: Program, hints: Mapping[Value, Cut], weights: Iterable[Value]
    ) -> None:
        self.members: dict[Op, OpCuts] = {}
        self.cuts: dict[Value, Cut] = {}
        self.reductions: dict[Value, int] = {}
        """The members' results that reduce over the batch, each with `SUM` or `MEAN`."""
        self.totals: dict[Value, Op] = {}
        """The reductions and the values computed from them, each with the op that reduces."""
        self._hints, self._learned = dict(hints), set(weights)
        self._rule = cut_rule(program.use_counts(), draws=True)
        self.coupling = ""
        """Why micro-batches may not give the whole batch's result. Empty if they do."""
        self.progress = 0
        """How many ops the proof got through."""
        try:
            self._prove(program)
        except _Coupling as reason:
            self.coupling = str(reason)

    def _prove(self, program: Program) -> None:
        for op in program.ops:
            self._follow(op)
            self.progress += 1
        if not self.members:
            self.progress = 0
            raise _Coupling("no layer works along the first axis of the arguments")
        for value in program.writes.values():
            if value in self.cuts or value in self.totals:
                raise _coupling(program.producers()[value], "updates a buffer from the samples")
        self._reach_upstream(program)

    def _follow(self, op: Op) -> None:
        """Classify `op`. Ops that depend on no weight, such as a count of labels, stay whole."""
        if is_learned := not self._learned.isdisjoint(op.operands):
            self._learned.update(op.defined)
        inner = [(i, self.cuts[value]) for i, value in enumerate(op.operands) if value in self.cuts]
        if totals := [value for value in op.operands if value in self.totals]:
            if inner or not _is_affine(op, totals):
                use = f"combines the samples, and {op.operator.name} at {op.origin} needs the total"
                raise _coupling(self.totals[totals[0]], use)
            self.totals.update(dict.fromkeys(op.defined, self.totals[totals[0]]))
        elif inner:
            if not (cuts := follow(op, inner, self._rule)):
                raise _coupling(op, "combines the samples, or is not known to keep them apart")
            self._add(op, cuts)
        elif hinted := [(i, self._hints[v]) for i, v in enumerate(op.operands) if v in self._hints]:
            cuts = next(filter(None, (self._rule(op, *hint) for hint in hinted)), None)
            if cuts and is_learned and any(cuts.results):
                self._add(op, cuts)
                return
            guess = Cut(0, 1, hinted[0][1].units)
            for value, cut in zip(op.defined, cuts.results if cuts else [guess] * len(op.defined)):
                if cut and value.type.shape and cut.fits(value.type.shape):
                    self._hints[value] = cut

    def _add(self, op: Op, cuts: OpCuts) -> None:
        self.members[op] = cuts
        for value, cut in zip(op.defined, cuts.results):
            if cut:
                self.cuts[value] = cut
            elif cuts.reduction:
                self.reductions[value], self.totals[value] = cuts.reduction, op

    def _reach_upstream(self, program: Program) -> None:
        """Add the ops whose results are only read in pieces: masks, noise, scaled inputs."""
        demands = Demands(self._rule, [*program.outputs, *program.writes.values()])
        for op in reversed(program.ops):
            if op not in self.members and (cuts := demands.meet(op)[0]):
                self._add(op, cuts)
            demands.add(op, self.members.get(op))


def _is_affine(op: Op, totals: list[Value]) -> bool:
    """Whether `op` is affine in `totals`, so that no micro-batch's gradient waits for the rest."""
    if not all(value.type.is_inexact for value in (*totals, *op.defined)) or RNG in op.args:
        return False
    if op.operator in registered_rules:
        return False
    if op.operator.view_of or op.operator is primitives.restride:
        return op.operands[0].type.dtype == op.defined[0].type.dtype
    if op.operator.affine == "in the first":
        return totals == [op.args["self"]]
    return op.operator.affine == "in all" or (op.operator.affine == "in each" and len(totals) == 1)


def _coupling(op: Op, what: str) -> _Coupling:
    is_custom = op.operator in (primitives.custom, primitives.custom_by_case)
    name = "the backward of an autograd.Function" if is_custom else op.operator.name
    return _Coupling(f"{name} at {op.origin} {what}")
