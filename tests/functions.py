"""Functions and library ops for a script, some of which change with the model's `number`."""

import torch
from torch import Tensor, nn
from torch.autograd import Function


class Twice(Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Optional(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.set_materialize_grads(False)
        return a.sin(), b.cos()

    @staticmethod
    def backward(ctx, *gradients):
        return gradients[::-1]


class Noisy(Twice):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand(gradient.shape)


class Linear(Function):
    """It has a weight, a missing bias, a tensor on its context, and a gradient to be summed."""

    @staticmethod
    def forward(ctx, x, weight, bias, shift):
        ctx.save_for_backward(x, None, weight)
        ctx.gate = (x @ weight.t() + shift).sigmoid()
        return ctx.gate * 2

    @staticmethod
    def backward(ctx, gradient):
        x, _, weight = ctx.saved_tensors
        gradient = 2 * gradient * ctx.gate * (1 - ctx.gate)
        return (
            gradient @ weight if ctx.needs_input_grad[0] else None,
            gradient.t() @ x,
            None,
            gradient,
        )


class Several(Function):
    """It returns a constant, an input and no tensor, and has `setup_context`."""

    @staticmethod
    def forward(a, b, scale=3):
        return (a * scale).tanh(), "text", a > 0, b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[2]
        ctx.save_for_backward(output[0], output[2])
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, first, text, mask, last):
        result, positive = ctx.saved_tensors
        return first * ctx.scale * (1 - result**2) + mask * 0.1, last * positive, None


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clone().mul_(3)


class Changing(Function):
    """Its forward and its backward take other paths as the model's state changes."""

    @staticmethod
    def forward(ctx, x, model, paths):
        ctx.model, ctx.paths, y = model, paths, x.tanh()
        ctx.save_for_backward(y)
        return y.cos() if "forward" in paths and model.number > 1.5 else y * model.number

    @staticmethod
    def backward(ctx, gradient):
        gradient, model = gradient * ctx.saved_tensors[0], ctx.model
        model.backwards = vars(model).get("backwards", 0) + 1
        if "backward" in ctx.paths and model.number > 1.5:
            gradient = gradient.sin()
        return gradient * model.number, None, None


@torch.library.custom_op("lowtide_taped::scaled", mutates_args=())
def scaled(x: Tensor, weight: Tensor, by: float = 2.0, *, noisy: bool = False) -> Tensor:
    return x * weight * by * (torch.rand_like(x) if noisy else 1)


def _keep(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.by = inputs[2]


def _of_scaled(ctx, gradient):
    x, weight = ctx.saved_tensors
    return gradient * weight * ctx.by, (gradient * x).sum(0), None


scaled.register_fake(lambda x, *_, **__: torch.empty_like(x))
scaled.register_autograd(_of_scaled, setup_context=_keep)


class Wrapping(Function):
    """As flash-attn's are: a library op in the forward, and one in the backward."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return scaled(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        return scaled(gradient, *ctx.saved_tensors, 0.5), None


class Scaling(nn.Parameter):
    """A subclass with Python of its own, as quantised weights are."""

    scale = 1.0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * cls.scale if func is Tensor.mul else result


_SCALING = Scaling(torch.linspace(0, 1, 16), requires_grad=False)


def with_a_subclass(m, a, b):
    Scaling.scale = m.number
    return a.mul(_SCALING) + _SCALING.data


class Tagged(Function):
    """Its backward reads attributes of its saved tensors, as Megatron's layers do."""

    @staticmethod
    def forward(ctx, x, weight):
        x.rate = 3
        ctx.save_for_backward(x, weight, x)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight, again = ctx.saved_tensors
        assert isinstance(weight, nn.Parameter) and again is x
        return gradient * weight * x.rate, (gradient * x).sum(0) * weight.rate


def with_a_tagged_weight(m, a, b):
    m.linear.bias.rate = m.number
    return Tagged.apply(a + b, m.linear.bias)


class Undeclared(Function):
    """It writes to its input and does not say so, as fused rotary embeddings do."""

    @staticmethod
    def forward(ctx, x):
        return x.mul_(2) + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class OnViews(Function):
    """As Triton kernels' wrappers do, it writes through flattened and shifted views."""

    @staticmethod
    def forward(ctx, x):
        result, half = torch.empty_like(x), len(x) // 2
        earlier = result[half:].t()
        torch.sin(x.flatten(), out=result.view(-1))
        result[1:][:, 2:].mul_(2)
        result[half - 1 :].view(-1)[3:7].add_(earlier.sum())
        ctx.save_for_backward(earlier.cos())
        return result

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient.view(-1)[len(gradient) :].mul_(ctx.saved_tensors[0].mean())
        return gradient


class Clipping(Function):
    """Its backward branches on its gradient, and writes over what it has saved."""

    @staticmethod
    def forward(ctx, x, weight, model):
        ctx.save_for_backward(x.cos(), weight)
        ctx.model, ctx.gate, ctx.factors = model, x.sigmoid(), [2, 3]
        return x.sin() * weight

    @staticmethod
    def backward(ctx, gradient):
        (slope, weight), factor = ctx.saved_tensors, ctx.factors.pop()
        if (norm := gradient.norm().item()) > 0.05 * ctx.model.number:
            gradient = gradient / norm
        return slope.mul_(gradient * weight * factor), gradient * ctx.gate, None


WRITING_TO_VIEWS = [
    lambda m, a, b: InPlace.apply(m.linear(a[None]))[0],
    lambda m, a, b: Undeclared.apply(torch.cat([a, b]).chunk(2)[0]),
]


def with_several(m, a, b):
    first, _, mask, last = Several.apply(a, b)
    return first * mask + last


def without_gradients(m, a, b):
    with torch.no_grad():
        return Twice.apply(scaled(a, m.linear.bias))


WITH_FUNCTIONS = [
    lambda m, a, b: Twice.apply(a) * Twice.apply(Twice.apply(b)),
    lambda m, a, b: Linear.apply(a, m.linear.weight, None, m.linear.bias),
    lambda m, a, b: InPlace.apply(a + b),
    lambda m, a, b: (Twice.apply(b), a.sin())[1],
    lambda m, a, b: Changing.apply(b, m, ["forward"]),
    lambda m, a, b: Changing.apply(Changing.apply(b, m, ["backward"]), m, []),
    lambda m, a, b: scaled(a, m.linear.bias, m.number),
    lambda m, a, b: scaled(b, weight=m.linear.bias, noisy=True),
    lambda m, a, b: Wrapping.apply(a, m.linear.bias),
    lambda m, a, b: OnViews.apply(a),
    lambda m, a, b: Clipping.apply(a, m.linear.bias, m),
    *(with_several, without_gradients, with_a_subclass, with_a_tagged_weight),
]
