"""`train_step`: forward, loss and backward as one program."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.api.verification import Comparison, Verification
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.executable import Executable
from lowtide.compiler.plan import Plan, Point
from lowtide.compiler.spec import StepSpec
from lowtide.distributed.ddp import Replicas
from lowtide.errors import ArgumentError
from lowtide.ir import Value
from lowtide.offload import store_of
from lowtide.offload.absent import check_present
from lowtide.parameters.fsdp.run import Team
from lowtide.parameters.fsdp.takeover import Sharding
from lowtide.parameters.gradients import Sender
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.parameters.placement import Placement
from lowtide.record.external.sending import Sending
from lowtide.runtime import chain
from lowtide.runtime.call import Call
from lowtide.runtime.execution import Execution
from lowtide.runtime.loss import checked, checked_scale, scalar_in
from lowtide.support.interrupts import cleanly_interruptible

if TYPE_CHECKING:
    from lowtide.parameters.checkpoints.whole import WholeState

Path = str | os.PathLike[str]


class TrainStep:
    """A training step that is no pipeline. Each call records, compiles or looks up, and runs."""

    def __init__(
        self,
        model: Callable[..., Any],
        loss: Callable[[Any], Any],
        optimizer: InStepOptimizer | None,
        compiler: Compiler,
        apply: Callable[..., Any] = operator.call,
        sharding: Sharding | None = None,
    ) -> None:
        """`apply(model, *args, **kwargs)` calls the model."""
        self._compiler = compiler
        self.model, self._replicas, self._apply = model, Replicas(model), apply
        self._model = self._replicas.module
        if self._replicas and optimizer is not None:
            raise ArgumentError(
                "optimizer= cannot honour DistributedDataParallel, whose gradients are whole only "
                "after the backward. Step the optimizer after the call instead."
            )
        self._loss, self._optimizer = loss, optimizer
        self._sharding = Sharding(compiler) if sharding is None else sharding
        self._sharding.add([getattr(self._model, "__self__", self._model)])
        self._placement = compiler.residents if isinstance(compiler.residents, Placement) else None
        if self._placement and self._replicas:
            self._placement.keeps_trained = True
        if self._placement and optimizer and optimizer.coupling:
            self._placement.keeps_trained = True
        self._last_called: Sequence[torch.nn.Module] = ()
        self._called = WeakValueDictionary[int, torch.nn.Module]()
        self.loss_scale: float | Tensor = 1.0
        """Multiplies the gradients, not the returned loss."""
        self.tolerance: float | None = None
        """The error that `verify` allows. By default it follows from the lowest precision."""
        self.plan: Plan | None = None
        """The plan last used."""

    def prepare(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Plan a step for these arguments, and leave the model as it was."""

        def plan(team: Team | None) -> Plan:
            call = Call(self._compiler, self._model, self._forward, args, kwargs, True)
            try:
                return self._compile(call, self._optimizer, team)[1].plan
            finally:
                call.bindings.undo()

        return self._sharding.around(plan, self._optimizer)

    def frontier(self, /, *args: Any, **kwargs: Any) -> list[Point]:
        """Peak against time over all budgets, from the lowest peak up. Changes nothing."""

        def points(team: Team | None) -> list[Point]:
            call = Call(self._compiler, self._model, self._forward, args, kwargs)
            try:
                if team:
                    team.agree(call, self._optimizer)
                return call.frontier(self._spec(call, self._optimizer, team))
            finally:
                call.bindings.undo()

        return self._sharding.around(points, self._optimizer)

    @cleanly_interruptible
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Add the gradients into `.grad`. Returns what the loss function did, detached."""
        args, kwargs = self._replicas.begin(args, kwargs)
        run = partial(self._run, args, kwargs, self._optimizer, self._replicas)
        with (
            nullcontext() if self._sharding.syncs_gradients else self.accumulate(),
            self._optimizer.all_or_none() if self._optimizer else nullcontext(),
        ):
            return self._sharding.around(run, self._optimizer)

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Calls in this block add to the gradients. They update nothing, and DDP sends nothing."""
        with (
            self._optimizer.paused() if self._optimizer else nullcontext(),
            self._replicas.no_sync(),
        ):
            yield

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm=`, the norm of the gradients of the last update, before clipping."""
        return self._optimizer.grad_norm if self._optimizer else None

    def state_dict(self) -> dict[str, Any]:
        """The model's state on the CPU. If it is all there already, it is not copied.

        All ranks of a sharded model call it. The first gets the state, and the others nothing.
        """
        with self._state(None, None) as state:
            return state.state_dict()

    def save(
        self,
        path: Path,
        optimizer: torch.optim.Optimizer | None = None,
        extra: Any = None,
        *,
        weights_only: bool = False,
    ) -> None:
        """Write a checkpoint into a folder. `extra` is any JSON value. All ranks call it.

        It has the state of `optimizer`, by default of the step's own, unless `weights_only`.
        """
        optimizer = chosen_optimizer(optimizer, self._optimizer, weights_only)
        with self._state(optimizer, self._roots()) as state:
            state.save(path, extra)

    def load(
        self,
        path: Path,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        device: torch.device | str | None = None,
        weights_only: bool = False,
        strict: bool = True,
    ) -> Any:
        """Read safetensors or a checkpoint, and return the saved `extra`.

        It restores `optimizer`, by default the step's own if one was saved, unless `weights_only`.
        With `strict`, a stored tensor for which the model has no place is an error. Tensors on the
        meta device move to `device`: by default that of the other weights, or else the current
        accelerator if there is one.
        """
        from lowtide.parameters.checkpoints import manifest

        saved = manifest.read(path)
        own = None if saved.get("optimizer") is None else self._optimizer
        optimizer = chosen_optimizer(optimizer, own, weights_only)
        roots = self._roots() if saved.get("roots") else None
        if roots and "" in roots and not optimizer:  # A model's weights need no loss's state.
            roots = {key: root for key, root in roots.items() if not key or key in saved["roots"]}
        with self._state(optimizer, roots) as state:
            return state.load(path, device, strict, self._placement)

    def _roots(self) -> dict[str, torch.nn.Module]:
        from lowtide.parameters.checkpoints.roots import roots_of

        return roots_of(self._model, self._loss, [*self._called.values()], self._last_called)

    @contextmanager
    def _state(
        self, optimizer: torch.optim.Optimizer | None, roots: dict[str, torch.nn.Module] | None
    ) -> Iterator[WholeState]:
        """Without `roots`, a function's modules are named by its last call, as a pipeline's are."""
        from lowtide.parameters import table
        from lowtide.parameters.checkpoints import whole  # They take a second to import.

        sharding, named = self._sharding, table.Weights(self._model)
        sharding.add((named.roots if roots is None else roots).values())
        with sharding.as_shards(optimizer):
            if roots is not None:
                named.roots, named.has_lasting_names = roots, True
            elif not named.roots:
                named.include(self._last_called, ())
            ranks = self._replicas.ranks
            yield whole.WholeState(named, optimizer, self._optimizer, ranks, sharding.weights)

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Run one step here and one in eager, which takes eager's memory, and undo both.

        Raises `VerificationError` if they differ by more than `self.tolerance`.
        """

        def eager() -> Any:
            result = self._forward(*args, **kwargs)
            with _torch.no_autocast():
                (scalar_in(result) * self.loss_scale).backward()
            return result

        def recorded(team: Team | None) -> Call:
            call = Call(self._compiler, self._model, self._forward, args, kwargs)
            call.bindings.undo()
            if team:
                team.check_fsdp_could_run(call)
            return call

        call, run = (
            self._sharding.around(recorded),
            partial(self._run, args, kwargs, None, Replicas(None)),
        )
        sharded = {id(each.stand_in): each.managed.parameter for each in self._sharding.weights}
        comparison = Comparison(call.trace, call.bindings, (args, kwargs), sharded)
        return comparison.run(eager, partial(self._sharding.around, run), self.tolerance)

    def _run(
        self,
        args: Any,
        kwargs: Any,
        optimizer: InStepOptimizer | None,
        replicas: Replicas,
        team: Team | None,
    ) -> Any:
        if self._optimizer:
            self._optimizer.check_is_whole()
        call = Call(self._compiler, self._model, self._forward, args, kwargs, True, Sending.AS_READ)
        execution = None
        try:
            with _torch.plain_dispatch():
                try:
                    check_present(call.bindings.inputs.values())
                    spec, executable = self._compile(call, optimizer, team)
                    seed = self._seed(spec.targets[0])
                    totals: list[Any] = [call.tensors[i].grad for i in executable.added]
                    if totals and not team:
                        call.check_indices(spec)
                    inputs = [*call.inputs(), seed, *call.bindings.computed.values(), *totals]
                    stores = self._placement.stores if self._placement else ()
                    sender = Sender(call.tensors, _fresh_norms(call, optimizer))
                    execution = Execution(executable, inputs, call.callbacks, stores, sender, team)
                    if team:
                        team.depart(executable, call)
                    with torch.no_grad(), _adding_into(totals):
                        call.publish(execution, attach=lambda bases: {})
                except BaseException:
                    call.bindings.undo()
                    raise
                prompt = optimizer if call.updates_early(optimizer) else None
                backward = _SeededBackward(execution, call.tensors, prompt)
                ends = [*map(_without_history, call.tensors)] if team else call.tensors
                (end,) = chain.attach(backward, [seed], ends, spec.receivers, executable.deliveries)
            # On autograd's own thread, cuBLAS would take a second workspace.
            with _torch.no_autocast(), torch.autograd.set_multithreading_enabled(False):
                try:
                    replicas.expect_backward(end).backward(seed)
                    if team:
                        pairs = (
                            (t, end.grad) for t, end in zip(call.tensors, ends) if t is not end
                        )
                        outer = [(tensor, grad) for tensor, grad in pairs if grad is not None]
                        self._sharding.end_backward(team, outer, optimizer)
                    if optimizer:
                        optimizer.finish()
                except BaseException as error:
                    execution.close()  # Gradients may still be on their way out.
                    if optimizer:
                        optimizer.discard(error)
                    raise
        finally:
            if execution:
                execution.close()
        return call.bindings.result

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            raise ArgumentError(
                "a training step was called under no_grad or inference_mode. To evaluate, call "
                "the model itself."
            )
        return checked(self._loss(self._apply(self._model, *args, **kwargs)))

    def _spec(self, call: Call, optimizer: InStepOptimizer | None, team: Team | None) -> StepSpec:
        if optimizer:
            optimizer.refresh()
            optimizer.check_is_ready()
            if self._placement:
                optimizer.part_bytes = self._placement.part_bytes(call)
        loss = call.value_of(scalar_in(call.bindings.result))
        spec = call.spec([loss], True, optimizer, can_send=not self._replicas)
        return team.with_reductions(spec, call, optimizer) if team else spec

    def _compile(
        self, call: Call, optimizer: InStepOptimizer | None, team: Team | None
    ) -> tuple[StepSpec, Executable]:
        if team:
            team.agree(call, optimizer)
        make_spec = partial(self._spec, call, optimizer, team)
        if self._placement:
            spec, executable = self._placement.fit(call, make_spec)
        else:
            executable = call.compile(spec := call.with_computed(make_spec()))
        self.plan, modules = executable.plan, call.bindings.modules
        if modules != self._last_called:
            self._called.update({id(module): module for module in modules})
            self._last_called = modules
        return spec, executable

    def _seed(self, loss: Value) -> Tensor:
        scale = checked_scale(self.loss_scale, self._optimizer is not None)
        seed = loss.type.packed().empty()
        return (
            seed.copy_(scale.detach().view(())) if isinstance(scale, Tensor) else seed.fill_(scale)
        )


def chosen_optimizer(
    given: torch.optim.Optimizer | None, own: InStepOptimizer | None, weights_only: bool
) -> torch.optim.Optimizer | None:
    """The optimizer to save or load."""
    if given and weights_only:
        raise ArgumentError("weights_only=True leaves the optimizer out: pass only one of them")
    return given or (own.wrapped if own and not weights_only else None)


def _without_history(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def _fresh_norms(call: Call, optimizer: InStepOptimizer | None) -> dict[int, Tensor] | None:
    """Where to note the norms of gradients as they leave, if nothing will change those later."""
    if not (optimizer and optimizer.may_clip):
        return None
    optimizer.norms = {}
    are_final = not (optimizer.is_paused or optimizer.caller_updates) and call.owns_backward()
    return optimizer.norms if are_final else None


@contextmanager
def _adding_into(totals: Sequence[Tensor]) -> Iterator[None]:
    """Around a forward whose slices also add their gradients into these `.grad` tensors."""
    torch.autograd.graph.increment_version(totals)
    try:
        yield
    except BaseException as error:
        if totals:
            error.add_note(
                "`.grad` may now include some slices of this batch. Zero it before you go on."
            )
        raise


class _SeededBackward:
    """Gives autograd the gradients, and has the optimizer step each once it is in `.grad`."""

    def __init__(
        self, execution: Execution, tensors: Sequence[Tensor], optimizer: InStepOptimizer | None
    ) -> None:
        self._execution, self._tensors, self._optimizer = execution, tensors, optimizer
        self._delivered: Sequence[int] = ()

    def start(self, tangents: Sequence[Tensor | None]) -> None:
        """Nothing to do: the loss's gradient was an input of the program."""

    def gradients(self, receivers: Sequence[int], finish: bool) -> list[Tensor | None]:
        if self._optimizer:  # Autograd has put the last gradients into `.grad` by now.
            delivered = (self._tensors[i] for i in self._delivered)
            self._optimizer.update(each for each in delivered if not store_of(each))
        self._delivered = receivers
        return self._execution.gradients(receivers, finish)
