import pytest
import torch
from oracle import Sandwich, features, operators
from torch.testing import assert_close

import lowtide
from lowtide.autodiff.templates import registered_rules


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def result_of(program, name):
    return next(op for op in program.ops if op.operator.name == name).results[0]


def test_a_models_gradients_by_name():
    model, x = Sandwich(), features()
    program = lowtide.capture(model, x)
    wrt = [program.input(name) for name, _ in model.named_parameters()]
    expected = torch.autograd.grad(model(x), list(model.parameters()))
    assert_close(lowtide.run(lowtide.grad(program, wrt=wrt), x), expected)


def test_several_outputs_with_grad_outputs():
    def f(x, y):
        return x * y, (x + y).sum()

    x, y = leaves(3, 3)
    program, seed = lowtide.capture(f, x, y), torch.randn(3)
    new_input = lowtide.Value(program.outputs[0].type)
    gradients = lowtide.grad(program, grad_outputs=[new_input, None])
    expected = torch.autograd.grad(f(x, y), (x, y), (seed, None))
    assert_close(lowtide.run(gradients, x, y, seed), expected)


def test_wrt_an_intermediate_prunes_all_below_it():
    (x,) = leaves(3)
    program = lowtide.capture(lambda x: x.sin().exp().sum(), x)
    gradient = lowtide.grad(program, wrt=result_of(program, "aten.sin"))
    assert_close(lowtide.run(gradient, x), (x.sin().exp(),))
    assert not {"aten.cos", "aten.sum"} & set(operators(gradient))


def test_a_no_gradient_set_and_an_unreached_input():
    x, y = leaves(3, 3)
    program = lowtide.capture(lambda x, y: (x.sin() * x).sum(), x, y)
    gradients = lowtide.grad(program, no_grad=[result_of(program, "aten.sin")])
    assert_close(lowtide.run(gradients, x, y), (x.sin(), None))


def test_gradients_of_gradients():
    def f(x):
        return (x.tanh() @ x.softmax(-1)).sigmoid().sum()

    (x,) = leaves((3, 3), dtype=torch.float64)
    program, expected = lowtide.capture(f, x), f(x)
    for _ in range(3):
        program = lowtide.grad(program)
        (expected,) = torch.autograd.grad(expected.sum(), x, create_graph=True)
        assert_close(lowtide.run(program, x), (expected,))


def test_an_output_given_twice_counts_twice():
    (x,) = leaves(3)
    program = lowtide.capture(torch.sin, x)
    (y,) = program.outputs
    assert_close(lowtide.run(lowtide.grad(program, [y, y]), x), (2 * x.cos(),))


def test_a_registered_rule_reaches_programs_and_steps():
    (x,) = leaves(3)
    step = lowtide.train_step(lambda x: x.round().sum())
    step(x)
    try:
        lowtide.register_rule("aten.round")(lambda grad, result, x: grad * x)
        assert_close(lowtide.run(lowtide.grad(lowtide.capture(torch.round, x)), x), (x,))
        step(x)
        assert_close(x.grad, x)
    finally:
        registered_rules.clear()


def test_values_of_another_program_are_refused():
    first, second = (lowtide.capture(torch.sin, *leaves(3)) for _ in range(2))
    with pytest.raises(lowtide.ArgumentError, match="no value of this program"):
        lowtide.grad(first, wrt=second.inputs)


class TestStopGradient:
    def test_frozen_list_members_can_be_thawed(self):
        tensors = [torch.randn(3), torch.randn(3)]
        program = lowtide.capture(lambda xs: torch.stack(xs).sum(), tensors)
        assert lowtide.run(lowtide.grad(program), tensors) == ([None, None],)
        for value in program.inputs[0]:
            value.stop_gradient = False
        assert_close(lowtide.run(lowtide.grad(program), tensors), ([torch.ones(3)] * 2,))

    def test_thawing_one_member_opens_only_its_element(self):
        tensors = [torch.randn(3), torch.randn(3)]
        program = lowtide.capture(lambda xs: [x.sin() for x in xs], tensors)
        program.inputs[0][1].stop_gradient = False
        gradients = lowtide.grad(program)
        assert [value.differentiable for value in program.outputs[0]] == [False, True]
        assert_close(lowtide.run(gradients, tensors), ([None, tensors[1].cos()],))

    def test_a_users_stop_survives_the_refresh(self):
        x = torch.randn(3)
        program = lowtide.capture(lambda x: x.sin() * x, x)
        result_of(program, "aten.sin").stop_gradient = True
        program.inputs[0].stop_gradient = False
        for _ in range(2):
            assert_close(lowtide.run(lowtide.grad(program), x), (x.sin(),))

    @pytest.mark.parametrize("stop", [torch.Tensor.detach, torch.no_grad()(torch.clone)])
    def test_a_models_stop_survives_thawing(self, stop):
        x = torch.randn(3)
        program = lowtide.capture(lambda x: stop(x.sin()) * x, x)
        program.inputs[0].stop_gradient = False
        assert_close(lowtide.run(lowtide.grad(program), x), (x.sin(),))


class TestLists:
    def test_unused_pieces_get_zeros_of_their_own_type(self):
        (x,) = leaves(6, dtype=torch.float64)
        program = lowtide.capture(lambda x: x.split([1, 2, 3])[1], x)
        expected = torch.tensor([0, 1, 1, 0, 0, 0], dtype=torch.float64)
        assert_close(lowtide.run(lowtide.grad(program), x), (expected,))

    def test_a_repeated_member_accumulates(self):
        x, y = leaves(2, 3)
        program = lowtide.capture(lambda x, y: torch.cat([x, y, x]).square(), x, y)
        assert_close(lowtide.run(lowtide.grad(program), x, y), (4 * x, 2 * y))
