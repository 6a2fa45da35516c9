"""Every differentiable float32 entry of PyTorch's operator database."""

from __future__ import annotations

import sys
from functools import cache

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import lowtide
from conformance import Outcome, Verdict, device, fuse
from conformance.audit import Audit
from conformance.judge import judge, worst

SAMPLES = 6
DTYPE = torch.float32


@cache
def _entries():
    return {
        entry.full_name: entry
        for entry in op_db
        if entry.supports_autograd and DTYPE in entry.supported_backward_dtypes(device())
    }


def names() -> list[str]:
    return list(_entries())


def samples(name: str):
    """Functions from the tensors that want a gradient to results that have one, and the tensors."""
    entry = _entries()[name]
    torch.manual_seed(0)
    every = list(entry.sample_inputs(device(), DTYPE, requires_grad=True))
    for sample in every[:: max(len(every) // SAMPLES, 1)]:
        leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        wanted = [i for i, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)]

        def function(*tensors, leaves=leaves, layout=layout, wanted=wanted, sample=sample):
            given = dict(zip(wanted, tensors))
            args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], layout)
            torch.manual_seed(1)
            results = tree_leaves(sample.output_process_fn_grad(entry.op(*args, **kwargs)))
            return tuple(x for x in results if getattr(x, "requires_grad", False))

        yield function, [leaves[i].detach().requires_grad_() for i in wanted]


def _loss(results):
    """Weighs each element differently, so that no error cancels."""
    reals = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]
    dense = [x.to_dense().flatten() for x in reals]
    return sum((x * torch.arange(1, len(x) + 1, device=x.device).sin()).sum() for x in dense)


ORDERS = (
    lambda rank: [*reversed(range(rank))],
    lambda rank: [0, *range(2, rank), 1][:rank],  # Channels last.
    lambda rank: [*range(rank - 2), rank - 1, rank - 2][-rank:],
    lambda rank: [1, 0, *range(2, rank)][:rank],  # Sequence first.
)
"""Orders of a tensor's axes in memory, from the outermost."""


def _stored_in(order, gap, tensor):
    """A copy with its axes in that order, and `gap` unused elements after each innermost row."""
    if tensor.dim() < 2 or tensor.layout != torch.strided:
        return tensor
    axes = order(tensor.dim())
    shape = [n + gap * (axis == axes[-1]) for axis, n in enumerate(tensor.shape)]
    stored = torch.empty_permuted(shape, axes, dtype=tensor.dtype, device=tensor.device)
    stored = stored.narrow(axes[-1], 0, tensor.shape[axes[-1]])
    return stored.copy_(tensor.detach()).requires_grad_()


def audited(function, tensors) -> list[str]:
    """The faults in declared facts, on the sample as it is and in other layouts."""
    with Audit() as audit:
        torch.autograd.grad(_loss(function(*tensors)), tensors, allow_unused=True)
    audit.only_layouts = True
    for order in ORDERS if audit.sees_layouts and any(x.dim() > 1 for x in tensors) else ():
        for count, gap in {(1, 0), (len(tensors), 1)}:
            permuted = [*(_stored_in(order, gap, x) for x in tensors[:count]), *tensors[count:]]
            try:
                function(*permuted)
            except RuntimeError:  # Eager does not take this layout either.
                continue
            with audit:
                function(*permuted)
    return audit.faults


def _check_sample(function, tensors) -> list[Outcome]:
    def model(*tensors):
        return _loss(function(*tensors))

    def through_the_ir():
        program = lowtide.capture(model, *tensors)
        gradients = lowtide.grad(program, wrt=program.inputs[: len(tensors)])
        return *lowtide.run(program, *tensors), *lowtide.run(gradients, *tensors)

    def as_a_step():
        return lowtide.train_step(model, "min", fuse=fuse())(*tensors), *(x.grad for x in tensors)

    loss = model(*tensors)
    expected = (loss, *torch.autograd.grad(loss, tensors, allow_unused=True))
    faults = [Outcome(Verdict.WRONG, fault) for fault in audited(function, tensors)]
    return [*faults, judge(through_the_ir, expected), judge(as_a_step, expected)]


def beyond_the_mock(name: str) -> Outcome | None:
    """The outcome of an entry that the mock cannot run even in eager."""
    try:
        for function, tensors in _usable(name) if "conformance.mockcuda" in sys.modules else ():
            torch.autograd.grad(_loss(function(*tensors)), tensors, allow_unused=True)
    except Exception as error:
        return Outcome(Verdict.SKIPPED, f"{type(error).__name__}: {error}")
    return None


def _usable(name: str) -> list:
    return [(f, tensors) for f, tensors in samples(name) if tensors and f(*tensors)]


def check(name: str) -> Outcome:
    if skipped := beyond_the_mock(name):
        return skipped
    outcomes = [outcome for sample in _usable(name) for outcome in _check_sample(*sample)]
    return worst(outcomes) if outcomes else Outcome(Verdict.FAILED, "no sample has a gradient")
