"""Every declared axis of every operator, against the kernel on the whole."""

import pytest
from torch.testing import assert_close

import conformance.axes
import lowtide
from conformance import Verdict
from conformance.axis_samples import SAMPLES, operands
from lowtide.ir import Program, operator
from lowtide.split import analysis, axes
from lowtide.split.analysis import Cut, op_cuts
from lowtide.split.pieces import Copy, shares
from lowtide.split.regions import Region
from lowtide.split.tiles import Tiler


def cuts_of(shape):
    for dim, size in enumerate(shape):
        pairs = ((o, u) for o in (1, 2, 4, 6) for u in (2, 3, 4, 6))
        yield from (Cut(dim, outer, units) for outer, units in pairs if size % (outer * units) == 0)


@pytest.mark.parametrize("index", range(len(SAMPLES)))
def test_pieces_give_the_whole(index):
    x, y = operands()
    program, checked = lowtide.capture(SAMPLES[index], x, y), 0
    for at, op in enumerate(program.ops):
        values = [*op.operands, *op.defined]
        ways = {op_cuts(op, i, cut) for i, v in enumerate(values) for cut in cuts_of(v.type.shape)}
        for way in filter(None, ways) if "empty" not in op.operator.name else ():
            if (
                way.adds_to_first
                and at
                and "zeros" not in program.producers().get(op.operands[0], op).operator.name
            ):
                continue
            results = tuple(v for v, cut in zip(op.defined, way.results) if cut or way.reduction)
            region = Region(at, at, next(filter(None, way.operands + way.results)).units)
            region.add(op, way, at)
            tiled = halving(region).run([op], results, lambda scope, _: scope)
            if op.operator.view_of:  # The whole is viewed anew, so look at the pieces.
                results, tiled = joined_pieces(region, op)
            pieces = Program(program.inputs, program.ops[:at] + tiled, results, state=program.state)
            whole = Program(
                program.inputs,
                program.ops,
                tuple(op.defined) if op.operator.view_of else results,
                state=program.state,
            )
            assert_close(lowtide.run(pieces, x, y), lowtide.run(whole, x, y), msg=f"{op} {way}")
            checked += 1
    assert checked


def halving(region):
    return Tiler(region, [Copy(units) for units in shares(region.units, 2)], {})


def joined_pieces(region, op):
    tiler = halving(region)
    tiler.run([op], (), lambda scope, _: scope)
    return tuple(tiler._joined(value, op) for value in op.defined), tiler._builder.ops


@pytest.mark.parametrize(
    "name", ["fft.rfft2", "linalg.solve", "scatter_add", "cumprod", "diag_embed"]
)
def test_the_suite_checks_facts_against_kernels(name):
    assert conformance.axes.check(name).verdict is Verdict.EQUAL


def test_the_suite_finds_a_wrong_fact(monkeypatch):
    monkeypatch.setitem(axes._FACTS, operator("aten.cumprod"), axes.elementwise)
    monkeypatch.setattr(analysis, "_known", analysis.BoundedCache(64))
    assert conformance.axes.check("cumprod").verdict is Verdict.WRONG
