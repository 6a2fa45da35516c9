"""The dispatch mode under which a model's forward runs."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Op, Operator, Origin, TensorType, Value, kernels, operator, primitives
from lowtide.ir.infer import Inferred, NeedsData, NoMetaKernel, infer
from lowtide.ir.operators import Arguments, Effect
from lowtide.ir.placement import default_generator
from lowtide.ir.program import NEVER_AGAIN, TOP_LEVEL, Scope, signature
from lowtide.ir.registry import is_foreign, seen_to_draw
from lowtide.ir.requests import Callback
from lowtide.marks import Mark, current_mark
from lowtide.record.autograd.gradients import Gradients
from lowtide.record.external.collectives import record_collective
from lowtide.record.failures import own_fault
from lowtide.record.origins import PathOf, current_origin, refusal
from lowtide.record.reading.eager_ops import EagerOps
from lowtide.record.reading.reads import Evaluator, Reads
from lowtide.record.reading.seen import HASHED_BYTES, check_unchanged
from lowtide.record.state.draws import DRAW_SCRATCH, Draws
from lowtide.record.state.modules import refuse_placements
from lowtide.record.state.process import before_unseen
from lowtide.record.state.rollback import Rollback
from lowtide.record.tensors.inputs import Inputs
from lowtide.record.tensors.placeholder import Binding, Placeholder, Storage, start_of
from lowtide.record.tensors.windows import cut, paste
from lowtide.record.tracer import Handler, Tracer

aten = torch.ops.aten
_RESIZE = operator("aten.resize_")


class Recorder(Tracer):
    """A `Tracer` for whole models: also tracks real tensors, gradients, generators and reads."""

    def __init__(
        self,
        evaluate: Evaluator,
        rollback: Rollback,
        path_of: PathOf,
        for_replay: bool,
    ) -> None:
        super().__init__()
        self._for_replay = for_replay
        self.rollback = rollback
        self.inputs = Inputs(self.builder)
        self.draws = Draws(self.inputs, rollback.torch_generators)
        self.gradients = Gradients(self, lambda t: self.inputs.add(t, TensorType.of(t)))
        scratch = DRAW_SCRATCH + HASHED_BYTES * for_replay
        self.reads = Reads(self.builder, self.inputs, evaluate, self.values_in_use, scratch)
        self.callbacks: list[Callable[..., Sequence[Tensor | None]]] = []
        """The Python functions that `Callback` requests call, by number."""
        self.turns = itertools.count()
        """Numbers the collectives."""
        self.gained_history: dict[int, Tensor] = {}
        """Real tensors without a gradient that were overwritten by something with one."""
        self.eager_ops = EagerOps(self, takes_fingerprints=for_replay)
        self.side_effects: list[str] = []
        """Descriptions of what the forward did outside the program, which a replay would miss."""
        self.lost_savings: dict[str, None] = {}
        self.stand_ins: set[int] = set()
        """The ids of the placeholders that replace arguments with a `grad_fn`."""
        self._path_of = path_of
        self._regions: dict[Mark, int] = {}
        self._placeholders: list[weakref.ref[Tensor]] = []
        self.place: tuple[Origin, Scope] | None = None
        """Set while a call is recorded after the model has gone on: where it was made."""
        self.is_tracking = False
        """Whether autograd is recording the current op."""
        self.wanted = 0
        """How many operands of the current op require a gradient."""
        rollback.add(self.draws.undo)
        rollback.add(self.cut_gained_history)

    def close(self) -> None:
        """Break reference cycles, so that the batch and read values are freed without a GC run."""
        self._handlers.clear()
        del self.rollback, self.inputs, self.draws, self.gradients, self.reads
        del self.callbacks, self.eager_ops, self._path_of

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_torch_function():
            before_unseen((args, kwargs))
            self.prepare_op()
            for kind in types:
                if not issubclass(kind, Placeholder) and _torch.has_own_dispatch(kind):
                    refuse_placements((args, kwargs))
                    # Autograd differentiates the outer op, so its node will be an opaque one.
                    with self, torch.no_grad():
                        return kind.__torch_dispatch__(func, types, args, kwargs or {})
            try:
                return super().__torch_dispatch__(func, types, args, kwargs)
            except Exception as error:
                if fault := own_fault(error, _RAISE_EAGERS_ERRORS):
                    raise fault from error
                raise

    def prepare_op(self) -> None:
        self.gradients.settle()
        place = self.place or (current_origin(self._path_of), self.scope())
        self.builder.origin, self.builder.scope = place
        # No gradient flows through the backward of a Function, whatever graphs it builds itself.
        self.is_tracking, self.wanted = torch.is_grad_enabled() and self.journal is None, 0

    def scope(self) -> Scope:
        if not (mark := current_mark()):
            return TOP_LEVEL
        number = self._regions.setdefault(mark, len(self._regions) + 1)
        return Scope(number if mark.always else NEVER_AGAIN)

    def handler(self, func: Any) -> Handler:
        if operator(func).effect is Effect.COLLECTIVE:
            return partial(record_collective, self)
        if func is aten.record_stream.default:
            return super().handler(func)
        if func is aten._fused_moving_avg_obs_fq_helper.default:
            return self._observe
        if func is aten.lift_fresh.default:
            return self._lift
        if func is aten.index.Tensor:
            return self._index
        if func.overloadpacket in (aten.index_put, aten.index_put_, aten._index_put_impl_):
            return self._index_put
        if _torch.has_declared_effect(func):
            return self.eager_ops.run_for_its_effect
        if not _returns_a_tensor(func):
            return self.eager_ops.without_tensor_result
        return super().handler(func)

    def missed_by_a_replay(self) -> list[str]:
        """Describe each effect of the forward that a replay would not repeat."""
        if not self._for_replay:
            return []
        seeding = [] if self.draws.can_be_replayed() else ["the model sets a generator's state"]
        sending = ["a collective is sent while it is recorded"] if self.reads.outbox.sent else []
        carried = filter(None, [self.rollback.carried_state()])
        return [*self.side_effects, *carried, *seeding, *sending]

    def peak_bytes(self) -> int:
        """The recording's peak memory, excluding the programs that compute its reads."""
        working = max(self.inputs.constant_bytes, self.reads.peak_bytes)
        is_hashing = self._for_replay and bool(self.eager_ops.seen)
        return working + self.draws.scratch + HASHED_BYTES * is_hashing

    def add_callback(self, callback: Callable[..., Sequence[Tensor | None]]) -> Callback:
        self.callbacks.append(callback)
        return Callback(len(self.callbacks) - 1)

    def placeholder(self, value: Value, binding: Binding | None = None, start: int = 0) -> Tensor:
        tensor = super().placeholder(value, binding, start)
        self._placeholders.append(weakref.ref(tensor))
        if binding and binding.storage.is_real:
            self.inputs.adopt(binding)
        return tensor

    def transfer(self, placeholder: Any, other: Any) -> None:
        """Make `other` what `placeholder` is. That is unusable afterwards."""
        _torch.swap_contents(placeholder, other)
        other.binding, other.owner = placeholder.binding, placeholder.owner
        self._placeholders.append(weakref.ref(other))

    def live_placeholders(self) -> list[Any]:
        live = [tensor for ref in self._placeholders if (tensor := ref()) is not None]
        self._placeholders = [weakref.ref(tensor) for tensor in live]
        return live

    def values_in_use(self) -> list[Value]:
        held = [tensor.binding.storage.value for tensor in self.live_placeholders()]
        return [*held, *self.draws.drawn().values(), *self.inputs.write_backs().values()]

    def known(self, tensor: Tensor) -> Binding | None:
        """The binding of `tensor`, unless it is a real one that no op has used."""
        return tensor.binding if isinstance(tensor, Placeholder) else self.inputs.known(tensor)

    def bind_real(self, tensor: Tensor) -> Binding:
        if binding := self.inputs.known(tensor):
            return binding
        if _torch.has_own_dispatch(type(tensor)) and not tensor.is_nested:
            refuse_placements(tensor)
            raise refusal(f"the gradient of a {type(tensor).__name__}", "Freeze that tensor.")
        binding = self.inputs.bind(tensor)
        if tensor.requires_grad:
            self.gradients.receive(tensor, binding.value)
        elif state := self.draws.true_state(tensor):
            self.side_effects.append("the model keeps or reads a generator's state")
            self.write(tensor, state, is_result=False)
        return binding

    def data(self, tensor: Tensor) -> Value:
        for exposed in self.binding(tensor).storage.exposed:
            check_unchanged(*exposed)
        return super().data(tensor)

    def operand(self, tensor: Tensor) -> Value:
        data = self.data(tensor)
        if not self.is_tracking:
            return data
        value = self.gradients.operand(tensor, data)
        self.wanted += value.differentiable
        return value

    def append(self, target: Operator, args: Arguments) -> tuple[Op, Inferred]:
        op, inferred = super().append(target, args)
        if not self.is_tracking:
            for value in op.defined:
                value.stop_gradient = True
        return op, inferred

    def produced(self, tensor: Any) -> Tensor:
        if self.wanted:
            self.gradients.expect_node(tensor, tensor.binding.value, self.wanted)
        return tensor

    def may_draw(self, target: Operator, args: Arguments) -> bool:
        """A foreign op in the forward may be recomputed, and must then draw what it drew before.

        One in a backward runs once, on the real generator, and in its turn if it is known to draw.
        """
        if not is_foreign(target) or target.view_of:
            return False
        infer(target, args, signature(target, args))  # Without a fake kernel, it is run at once.
        return self.journal is None or target in seen_to_draw

    def begin_draw(
        self, target: Operator, generator: Any, device: torch.device
    ) -> tuple[Value, Callable[[Value], None]]:
        return self.draws.begin(generator or default_generator(device))

    def _lift(self, target: Operator, given: dict[str, Any]) -> Tensor:
        """Make an input of a tensor that was built from Python data."""
        tensor = given["self"]
        if isinstance(tensor, Placeholder):
            return tensor
        if tensor.untyped_storage().resizable():
            return self.constant(tensor)
        self.side_effects.append("the model makes a tensor from a NumPy array")
        with _torch.plain_dispatch():  # NumPy owns it, and may refill it before the step runs.
            copy = tensor.clone()
        self.binding(copy).storage.exposed = ((tensor, copy),)
        return self.constant(copy)

    def constant(self, tensor: Tensor) -> Tensor:
        """Make an input of a real tensor allocated while recording. Autograd may give it a node."""
        self.inputs.note_constant(tensor)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        binding = self.binding(tensor)
        return self.placeholder(
            binding.value, Binding(binding.storage, binding.value), start_of(tensor)
        )

    def _index(self, target: Operator, given: dict[str, Any]) -> Any:
        """Convert masks to indices, so that finding the result's shape reads only the masks."""
        indices: list[Any] = []
        for index in given["indices"]:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                indices.append(index)
                continue
            _check_mask(index, given["self"], len(indices))
            with self:
                indices += index.nonzero().unbind(1)
        self.prepare_op()
        return self.emit(target, {**given, "indices": indices})

    def _index_put(self, target: Operator, given: dict[str, Any]) -> Any:
        """Convert masks to indices if `values` needs a gradient, whose shape depends on them."""
        is_wanted = self.is_tracking and given["values"].requires_grad
        return (self._index if is_wanted else self.emit)(target, given)

    def write(self, tensor: Tensor, new: Value, is_result: bool) -> None:
        binding = self.binding(tensor)
        if binding.storage.is_real:
            if self.journal is not None:
                raise refusal("a write to a buffer or parameter in an autograd.Function's backward")
            self.inputs.before_write(binding.storage)
            self._undo_version_later(tensor)
        if not is_result:
            new.stop_gradient = True
        elif self.wanted and new.type.is_inexact:
            self._expect_new_history(tensor, new)
        super().write(tensor, new, is_result)
        if binding.hidden:
            self._show_to_saved(binding.storage)

    def write_unseen(self, tensor: Tensor, new: Value) -> None:
        """Record a kernel's write through a pointer, which autograd does not see."""
        self.write(tensor, new, is_result=False)
        if not (binding := self.binding(tensor)).hidden:
            self._show_to_saved(binding.storage)

    def _show_to_saved(self, storage: Storage) -> None:
        """Make the tensors that autograd saved from `storage` see its latest contents."""
        if storage.saved and self.journal is not None:
            raise refusal(
                "a write through .data or a pointer, in an autograd.Function's backward, to a "
                "tensor that another op saved"
            )
        for old, start in storage.saved:
            latest = cut(self.builder, storage.value, old.type, start - storage.start)
            self.builder.call(primitives.overwritten, old, latest)

    def _undo_version_later(self, tensor: Tensor) -> None:
        source = self.inputs.source_of(self.binding(tensor).storage)
        if not source.is_inference():
            count = _torch.version(source)
            self.rollback.add(lambda: _torch.set_version(source, count))

    def _expect_new_history(self, tensor: Tensor, new: Value) -> None:
        """Expect the node of an in-place op, which autograd puts on the base of a view."""
        base = _torch.view_base(tensor)
        if base is None:
            base = tensor
        else:
            new = paste(self.builder, self.operand(base), new, start_of(tensor) - start_of(base))
        if not isinstance(base, Placeholder) and id(base) not in self.gained_history:
            if base.requires_grad:
                raise refusal(
                    "a write to a tensor that was computed outside the step and needs a gradient",
                    "Pass it as a separate argument, or clone it first.",
                )
            self.gained_history[id(base)] = base
        self.gradients.expect_node(base, new, self.wanted)

    def cut_gained_history(self) -> None:
        with _torch.plain_dispatch():
            for tensor in self.gained_history.values():
                tensor.detach_()

    def rebind(self, tensor: Tensor, binding: Binding, start: int) -> Tensor:
        if not isinstance(tensor, Placeholder):  # An `out=` argument that the kernel resized.
            new = binding.value
            self._reshape_real(_RESIZE, {"self": tensor, "size": new.type.shape})
            self.write(tensor, self.builder.with_strides(new, tensor.stride()), True)
            return tensor
        super().rebind(tensor, binding, start)
        if self.wanted:
            base = _torch.view_base(tensor)
            if base is None:
                self.gradients.expect_node(tensor, binding.value, self.wanted)
            else:
                binding.born = -1
                unchanged = self.builder.call("aten.alias", self.operand(base))
                self.gradients.expect_node(base, unchanged, self.wanted)
        return tensor

    def assign(self, tensor: Tensor, data: Tensor) -> None:
        """Do `tensor.data = data` for real. The ops so far keep the old memory."""
        before = self.inputs.retire(tensor)
        self.side_effects.append("the model replaces a tensor's memory or changes its shape")
        self.rollback.add(lambda: setattr(tensor, "data", before))
        with _torch.plain_dispatch():
            tensor.data = data

    def _reshape_real(self, target: Operator, given: dict[str, Any]) -> Tensor:
        tensor = given["self"]
        if tensor.requires_grad or self.journal is not None:
            raise refusal(
                f"{target.name} on a tensor from outside the step that needs a gradient, or in an "
                "autograd.Function's backward",
                "Use the out-of-place form.",
            )
        self._undo_version_later(tensor)
        with _torch.plain_dispatch():
            alias, size = tensor.data, tensor.untyped_storage().nbytes()
            kernels.apply(target, given | {"self": alias})
            if (grown := alias.untyped_storage().nbytes()) > size:
                self.inputs.constant_bytes += grown
        self.assign(tensor, alias)
        return tensor

    def _change_geometry(self, target: Operator, given: dict[str, Any]) -> Tensor:
        if isinstance(given["self"], Placeholder) or target.overload.overloadpacket is aten.set_:
            return super()._change_geometry(target, given)
        return self._reshape_real(target, given)

    def _resize(self, target: Operator, given: dict[str, Any]) -> Tensor:
        tensor = given["self"]
        shape = tuple(given["size"] if "size" in given else given["the_template"].shape)
        if isinstance(tensor, Placeholder) or tensor.shape == shape:
            return super()._resize(target, given)
        return self._reshape_real(_RESIZE, {"self": tensor, "size": shape})

    def _observe(self, target: Operator, given: dict[str, Any]) -> Any:
        """Size a per-channel observer's buffers, as its kernel does undeclared on first call."""
        if given.get("per_row_fake_quant") and not given["running_min"].numel():
            channels = [given["self"].size(given["ch_axis"])]
            with self, torch.no_grad():
                given["running_min"].resize_(channels).fill_(math.inf)
                given["running_max"].resize_(channels).fill_(-math.inf)
                given["scale"].resize_(channels)
                given["zero_point"].resize_(channels)
            self.prepare_op()
        return self.emit(target, given)

    def pack(self, tensor: Tensor) -> Any:
        with _torch.no_torch_function():
            before_unseen(tensor)
            if not isinstance(tensor, Placeholder) and (
                _torch.has_own_dispatch(type(tensor)) or tensor.layout != torch.strided
            ):
                return tensor
            saved = super().pack(tensor)
            saved.binding.storage.saved += ((saved.value, saved.start),)
            return saved

    def emit_untyped(
        self, target: Operator, given: dict[str, Any], args: Arguments, reason: NeedsData
    ) -> Any:
        if self.journal is not None and isinstance(reason, NoMetaKernel):
            return super().emit_untyped(target, given, args, reason)
        return self.eager_ops.run_for_its_results(target, given, args)


def note_lost_saving(reason: str) -> None:
    """Have the plan of the step that is being recorded say that a saving is off, and why."""
    if isinstance(recorder := _torch.innermost_dispatch_mode(), Recorder):
        recorder.lost_savings[reason] = None


@cache
def _returns_a_tensor(func: Any) -> bool:
    return any("Tensor" in str(result.type) for result in _torch.schema(func).returns)


def _check_mask(mask: Tensor, tensor: Tensor, axis: int) -> None:
    if mask.shape != tensor.shape[axis : axis + mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the "
            f"indexed tensor {list(tensor.shape)} at index {axis}"
        )


_RAISE_EAGERS_ERRORS = {each.__code__ for each in (kernels.apply, Tracer._expand, _check_mask)}
