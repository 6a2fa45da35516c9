"""What each pass makes of a small program. EXPECTTEST_ACCEPT=1 rewrites the expected texts."""
# ruff: noqa: E501

from textwrap import dedent

from expecttest import assert_expected_inline

import lowtide
from lowtide.passes import backward_memory, cleanup, indices, saved_tensors
from lowtide.passes.loops import close_loops
from lowtide.split import Split, narrow, split_forward


def after(text, *passes):
    """The body of the program once the passes have run."""
    program = lowtide.run_passes(lowtide.parse(f"lowtide-ir 1\n{text}"), passes, verify=True)
    return dedent(str(program).partition(") {\n")[2].removesuffix("}\n"))


def first(program, count):
    """The inputs and the results of so many ops, as the forward."""
    return {*program.inputs, *(value for op in program.ops[:count] for value in op.defined)}


def test_equal_ops_merge_and_dead_ones_go():
    text = """program(%x: float32[4]) {
      %a: float32[4] = aten.sin(%x)
      %b: float32[4] = aten.sin(%x)
      %dead: float32[4] = aten.cos(%x)
      %c: float32[4] = aten.add.Tensor(%a, %b)
      return %c
    }"""
    assert_expected_inline(
        after(text, "cse", "dce"),
        """\
%1: float32[4] = aten.sin(%0)
%2: float32[4] = aten.add.Tensor(%1, %1)
return %2
""",
    )


def test_constants_fold_but_a_division_by_zero_stays():
    text = """program() {
      %two: int64[4] = aten.full([4], 2, dtype=torch.int64)
      %six: int64[4] = aten.mul.Tensor(%two, 3)
      %bad: int64[4] = aten.remainder.Scalar(%six, 0)
      return %bad
    }"""
    assert_expected_inline(
        after(text, "constants", "dce"),
        """\
%0: int64[4] = aten.full([4], 6, dtype=torch.int64, device=device("cpu"))
%1: int64[4] = aten.remainder.Scalar(%0, 0)
return %1
""",
    )


def test_copies_and_neutral_arithmetic_go():
    text = """program(%x: float32[4]) {
      %a: float32[4] = aten.clone(%x)
      %b: float32[4] = aten.div.Scalar(%a, 1)
      %c: float32[4] = aten.mul.Scalar(%b, 2)
      return %c
    }"""
    assert_expected_inline(
        after(text, cleanup.strip_marks, cleanup.simplify_arithmetic),
        """\
%1: float32[4] = aten.mul.Tensor(%0, 2)
return %1
""",
    )


def test_a_composite_is_spelled_out():
    text = """program(%x: float32[4]) {
      %y: float32[4] = aten.silu(%x)
      return %y
    }"""
    assert_expected_inline(
        after(text, "decompose"),
        """\
%1: float32[4] = aten.sigmoid(%0)
%2: float32[4] = aten.mul.Tensor(%0, %1)
return %2
""",
    )


def test_a_cross_entropy_s_backward_becomes_one_op():
    text = """program(%x: float32[4, 6], %y: int64[4] stop, %seed: float32[]) {
      %p: float32[4, 6] = aten._log_softmax(%x, 1, False)
      %loss: float32[], %n: float32[] = aten.nll_loss_forward(%p, %y, None, 1, -100)
      %dp: float32[4, 6] = aten.nll_loss_backward(%seed, %p, %y, None, 1, -100, %n)
      %dx: float32[4, 6] = aten._log_softmax_backward_data(%dp, %p, 1, torch.float32)
      return %dx
    }"""
    merged = after(text, backward_memory.merge_cross_entropy_backward, "dce")
    assert_expected_inline(
        merged,
        """\
%3: float32[4, 6] = aten._log_softmax(%0, 1, False)
%4: float32[], %5: float32[] = aten.nll_loss_forward(%3, %1, None, 1, -100)
%6: float32[4, 6] = lowtide.cross_entropy_backward(%3, %2, %1, None, 1, -100, %5)
return %6
""",
    )


def test_a_convolution_s_weight_gradient_comes_first():
    text = """program(%g: float32[1, 4, 6], %x: float32[1, 2, 8], %w: float32[4, 2, 3]) {
      %dx: float32[1, 2, 8], %dw: float32[4, 2, 3], None = aten.convolution_backward(
        %g, %x, %w, None, [1], [0], [1], False, [0], 1, [True, True, False])
      return %dx, %dw
    }"""
    assert_expected_inline(
        after(text, backward_memory.halve_convolution_backward),
        """\
None, %3: float32[4, 2, 3], None = aten.convolution_backward(%0, %1, %2, None, [1], [0], [1], False, [0], 1, [False, True, False])
%4: float32[1, 2, 8], None, None = aten.convolution_backward(%0, %1, %2, None, [1], [0], [1], False, [0], 1, [True, False, False])
return %4, %3
""",
    )


def test_an_activation_s_backward_reads_the_side_that_is_kept_anyway():
    text = """program(%x: float32[4], %g: float32[4]) {
      %y: float32[4] = aten.leaky_relu(%x, 0.1)
      %dw: float32[4] = aten.mul.Tensor(%g, %y)
      %dx: float32[4] = aten.leaky_relu_backward(%g, %x, 0.1, False)
      return %dw, %dx
    }"""
    switched = after(text, lambda p: saved_tensors.read_the_side_that_is_kept(p, first(p, 1)))
    assert_expected_inline(
        switched,
        """\
%2: float32[4] = aten.leaky_relu(%0, 0.1)
%3: float32[4] = aten.mul.Tensor(%1, %2)
%4: float32[4] = aten.leaky_relu_backward(%1, %2, 0.1, False)
return %3, %4
""",
    )


def test_a_relu_keeps_one_bit_an_element():
    text = """program(%x: float32[8192], %g: float32[8192]) {
      %y: float32[8192] = aten.relu(%x)
      %dx: float32[8192] = aten.threshold_backward(%g, %y, 0)
      return %dx
    }"""

    def compact(program):
        return saved_tensors.compact(program, saved_tensors.compactable(program, first(program, 1)))

    assert_expected_inline(
        after(text, compact),
        """\
%2: float32[8192] = aten.relu(%0)
%3: bool[8192] = aten.le.Scalar(%2, 0)
%4: bool[8192] = aten.logical_not(%3)
%5: bool[8192] = aten.view(%4, [-1])
%6: uint8[1024] = lowtide.pack_bits(%5)
%7: bool[8192] = lowtide.unpack_bits(%6)
%8: bool[8192] = aten.view(%7, [8192])
%9: float32[8192] = aten._to_copy(%8, dtype=torch.float32)
%10: float32[8192] = aten.threshold_backward(%1, %9, 0)
return %10
""",
    )


def test_the_indices_of_a_dead_lookup_are_still_checked():
    text = """program(%table: float32[9, 2], %ids: int64[4] stop) {
      %rows: float32[4, 2] = aten.embedding(%table, %ids)
      return %rows
    }"""
    assert_expected_inline(
        after(text, indices.index_checks),
        """\
%1: int64[0] = lowtide.check_indices(%0, 0, 9, None)
return %1
""",
    )


def test_only_the_part_that_is_read_is_computed():
    text = """program(%x: float32[512, 256], %w: float32[256, 256]) {
      %h: float32[512, 256] = aten.mm(%x, %w)
      %y: float32[512, 256] = aten.gelu(%h)
      %row: float32[256] = aten.select.int(%y, 0, 0)
      %loss: float32[] = aten.sum(%row)
      return %loss
    }"""
    assert_expected_inline(
        after(text, lambda program: narrow(program, ())),
        """\
%2: float32[1, 512, 1, 256] = aten.view(%0, [1, 512, 1, 256])
%3: float32[1, 1, 1, 256] strides[131072, 256, 256, 1] = aten.slice.Tensor(%2, 1, 0, 1)
%4: float32[1, 256] = aten.view(%3, [1, 256])
%5: float32[1, 256] = aten.mm(%4, %1)
%6: float32[1, 256] = aten.gelu(%5)
%7: float32[256] = aten.select.int(%6, 0, 0)
%8: float32[256] = aten.alias(%7)
%9: float32[] = aten.sum(%8)
return %9
""",
    )


def test_slices_become_a_loop():
    text = """program(%x: float32[64, 8], %w: float32[8, 8]) {
      %h: float32[64, 8] = aten.mm(%x, %w)
      %y: float32[64, 8] = aten.tanh(%h)
      %loss: float32[] = aten.sum(%y)
      return %loss
    }"""

    def in_slices(program):
        opened, _ = split_forward(program, Split(16), ())
        return close_loops(opened, set(opened.values()))

    assert_expected_inline(
        after(text, in_slices),
        """\
[%2: float32[]], %3: uint8[0] = lowtide.loop([%1, %0], [None, 0], [], [None], 16, program(
  %0: float32[8, 8],
  %1: float32[4, 8],
) {
  %2: float32[4, 8] = aten.mm(%1, %0)
  %3: float32[4, 8] = aten.tanh(%2)
  %4: float32[] = aten.sum(%3)
  return %4
})
%4: float32[] = aten.alias(%2)
return %4
""",
    )
