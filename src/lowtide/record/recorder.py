"""The dispatch mode under which a model's forward runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Op, Operator, TensorType, Value, kernels, primitives, values_in
from lowtide.ir.infer import Inferred, NeedsData, NoMetaKernel, new_values, types_of
from lowtide.ir.operators import Arguments
from lowtide.ir.program import NEVER_AGAIN
from lowtide.marks import Region, current_region
from lowtide.record.draws import Draws
from lowtide.record.gradients import Gradients
from lowtide.record.inputs import Inputs
from lowtide.record.origins import current_origin, refusal
from lowtide.record.placeholder import Binding, Placeholder, start_of
from lowtide.record.reads import Evaluator, Reads
from lowtide.record.rollback import Rollback
from lowtide.record.seen import Read, run_at_once
from lowtide.record.tracer import Handler, Tracer
from lowtide.record.windows import cut, paste

aten = torch.ops.aten


class Recorder(Tracer):
    """Adds real tensors, gradient flow, generators and value reads to tracing."""

    def __init__(
        self, evaluate: Evaluator, rollback: Rollback, module_paths: Mapping[int, str]
    ) -> None:
        super().__init__()
        self.rollback = rollback
        self.inputs = Inputs(self.builder)
        self.draws = Draws(self.inputs)
        self.gradients = Gradients(self, lambda t: self.inputs.add(t, TensorType.of(t)))
        self.reads = Reads(self.builder, self.inputs, evaluate, self._values_in_use)
        self.callbacks: list[Callable[..., Sequence[Tensor | None]]] = []
        """What the host runs for request number i."""
        self.gained_history: dict[int, Tensor] = {}
        """Real tensors without a gradient that were overwritten by something with one."""
        self.seen_by_python: list[Read] = []
        self._module_paths = module_paths
        self._regions: dict[Region, int] = {}
        self._placeholders: list[weakref.ref[Tensor]] = []
        self._tracking = False
        """Whether autograd is recording the current op."""
        self._wanted = 0
        """How many operands of the current op require a gradient."""
        rollback.add(self.draws.undo)
        rollback.add(self.cut_gained_history)

    def close(self) -> None:
        """Break the cycles, or the batch and all that was read would wait for a collection."""
        self._handlers.clear()
        del self.rollback, self.inputs, self.draws, self.gradients, self.reads
        del self.callbacks, self.seen_by_python

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_torch_function():
            self.prepare_op()
            for kind in types:
                if kind is not Placeholder and _torch.has_own_dispatch(kind):
                    # Autograd differentiates the outer op, so its node will be an opaque one.
                    with self, torch.no_grad():
                        return kind.__torch_dispatch__(func, types, args, kwargs or {})
            return super().__torch_dispatch__(func, types, args, kwargs)

    def prepare_op(self) -> None:
        self.gradients.settle()
        origin = current_origin(self._module_paths)
        if region := current_region():
            number = self._regions.setdefault(region, len(self._regions) + 1)
            origin = origin._replace(region=number if region.always else NEVER_AGAIN)
        self.builder.origin = origin
        self._tracking, self._wanted = torch.is_grad_enabled(), 0

    def handler(self, func: Any) -> Handler:
        if func is aten.lift_fresh.default:
            return self._lift
        if func is aten.index.Tensor:
            return self._index
        if func.overloadpacket in (aten.index_put, aten.index_put_, aten._index_put_impl_):
            return self._index_put
        if not any("Tensor" in str(r.type) for r in _torch.schema(func).returns):
            return self._emit_without_tensor_result
        return super().handler(func)

    def add_callback(self, callback: Callable[..., Sequence[Tensor | None]]) -> int:
        self.callbacks.append(callback)
        return len(self.callbacks) - 1

    # Tensors and their values

    def placeholder(self, value: Value, binding: Binding | None = None, start: int = 0) -> Tensor:
        tensor = super().placeholder(value, binding, start)
        self._placeholders.append(weakref.ref(tensor))
        if binding and binding.storage.is_real:
            self.inputs.adopt(binding)
        return tensor

    def live_placeholders(self) -> list[Any]:
        live = [tensor for ref in self._placeholders if (tensor := ref()) is not None]
        self._placeholders = [weakref.ref(tensor) for tensor in live]
        return live

    def _values_in_use(self) -> list[Value]:
        held = [tensor.binding.storage.value for tensor in self.live_placeholders()]
        return held + list(self.draws.drawn().values())

    def bind_real(self, tensor: Tensor) -> Binding:
        if binding := self.inputs.known(tensor):
            return binding
        if _torch.has_own_dispatch(type(tensor)):
            raise refusal(f"the gradient of a {type(tensor).__name__}", "Freeze that tensor.")
        binding = self.inputs.bind(tensor)
        if tensor.requires_grad:
            self.gradients.receive(tensor, binding.value)
        return binding

    def data(self, tensor: Tensor) -> Value:
        if exposed := self.binding(tensor).storage.exposed:
            check_unchanged(*exposed)
        return super().data(tensor)

    def operand(self, tensor: Tensor) -> Value:
        data = self.data(tensor)
        if not self._tracking:
            return data
        value = self.gradients.operand(tensor, data)
        self._wanted += value.differentiable
        return value

    # Ops

    def append(self, target: Operator, args: Arguments) -> tuple[Op, Inferred]:
        op, inferred = super().append(target, args)
        if not self._tracking:
            for value in op.defined:
                value.stop_gradient = True
        return op, inferred

    def produced(self, tensor: Any) -> Tensor:
        if self._wanted:
            self.gradients.expect_node(tensor, tensor.binding.value, self._wanted)
        return tensor

    def begin_draw(
        self, target: Operator, generator: Any, device: torch.device
    ) -> tuple[Value, Callable[[Value], None]]:
        return self.draws.begin(generator or kernels.default_generator(device))

    def _lift(self, target: Operator, given: dict[str, Any]) -> Tensor:
        """A tensor made from Python data is real, and an input like any other."""
        tensor = given["self"]
        if type(tensor) is Placeholder:
            return tensor
        if tensor.untyped_storage().resizable():
            return self._constant(tensor)
        with _torch.plain_dispatch():  # NumPy owns it, and may refill it before the step runs.
            copy = tensor.clone()
        self.binding(copy).storage.exposed = (tensor, copy)
        return self._constant(copy)

    def _constant(self, tensor: Tensor) -> Tensor:
        """Makes an input of a tensor born just now. Autograd may yet give it a node."""
        self.inputs.note_born(tensor)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        binding = self.binding(tensor)
        return self.placeholder(
            binding.value, Binding(binding.storage, binding.value), start_of(tensor)
        )

    def _index(self, target: Operator, given: dict[str, Any]) -> Any:
        """Only the masks, not the indexed tensor, are needed to know the result's shape."""
        indices: list[Any] = []
        for index in given["indices"]:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                indices.append(index)
                continue
            if index.shape != given["self"].shape[len(indices) : len(indices) + index.dim()]:
                raise IndexError(
                    f"The shape of the mask {list(index.shape)} does not match the shape of the "
                    f"indexed tensor {list(given['self'].shape)} at index {len(indices)}"
                )
            with self:
                indices += index.nonzero().unbind(1)
        self.prepare_op()
        return self.emit(target, {**given, "indices": indices})

    def _index_put(self, target: Operator, given: dict[str, Any]) -> Any:
        """The gradient of what is put under a mask has the shape of `self[mask]`."""
        is_wanted = self._tracking and given["values"].requires_grad
        return (self._index if is_wanted else self.emit)(target, given)

    # Writes

    def write(self, tensor: Tensor, new: Value, is_result: bool) -> None:
        binding = self.binding(tensor)
        if binding.storage.is_real:
            if self.journal is not None:
                raise refusal("a write to a buffer or parameter in an autograd.Function's backward")
            self.inputs.before_write(binding.storage)
            self._undo_version_later(tensor)
        if not is_result:
            new.stop_gradient = True
        elif self._wanted and new.type.is_inexact:
            self._expect_new_history(tensor, new)
        super().write(tensor, new, is_result)
        if binding.hidden:
            storage = binding.storage
            for old, start in storage.saved:
                latest = cut(self.builder, storage.value, old.type, start - storage.start)
                self.builder.call(primitives.overwritten, old, latest)

    def _undo_version_later(self, tensor: Tensor) -> None:
        source = self.inputs.source_of(self.binding(tensor).storage)
        if not source.is_inference():
            count = _torch.version(source)
            self.rollback.add(lambda: _torch.set_version(source, count))

    def _expect_new_history(self, tensor: Tensor, new: Value) -> None:
        """Autograd hangs the node of an in-place op on the base, if `tensor` is a view."""
        base = _torch.view_base(tensor)
        if base is None:
            base = tensor
        else:
            new = paste(self.builder, self.operand(base), new, start_of(tensor) - start_of(base))
        if type(base) is not Placeholder and id(base) not in self.gained_history:
            if base.requires_grad:
                raise refusal(
                    "a write to a tensor that was computed outside the step and needs a gradient",
                    "Pass it as an argument of its own, or clone it first.",
                )
            self.gained_history[id(base)] = base
        self.gradients.expect_node(base, new, self._wanted)

    def cut_gained_history(self) -> None:
        with _torch.plain_dispatch():
            for tensor in self.gained_history.values():
                tensor.detach_()

    def rebind(self, tensor: Tensor, binding: Binding, start: int) -> Tensor:
        super().rebind(tensor, binding, start)
        if self._wanted:
            base = _torch.view_base(tensor)
            if base is None:
                self.gradients.expect_node(tensor, binding.value, self._wanted)
            else:
                binding.born = -1
                unchanged = self.builder.call("aten.alias", self.operand(base))
                self.gradients.expect_node(base, unchanged, self._wanted)
        return tensor

    # Saved tensors

    def pack(self, tensor: Tensor) -> Any:
        with _torch.no_torch_function():
            if type(tensor) is not Placeholder and (
                _torch.has_own_dispatch(type(tensor)) or tensor.layout != torch.strided
            ):
                return tensor
            saved = super().pack(tensor)
            saved.binding.storage.saved += ((saved.value, saved.start),)
            return saved

    # Value reads

    def _emit_without_tensor_result(self, target: Operator, given: dict[str, Any]) -> Any:
        if target.writes or target.returned_slots:
            has_tensor = any(isinstance(leaf, Tensor) for leaf in _torch.tree_leaves(given))
            if has_tensor and target.name != "aten._local_scalar_dense":
                return self.emit(target, given)
        # A check, a log line or `item`: it must happen now.
        args = {slot: self.convert(arg, self.data) for slot, arg in given.items()}
        return self._emit_with_data(target, given, args)

    def emit_untyped(
        self, target: Operator, given: dict[str, Any], args: Arguments, reason: NeedsData
    ) -> Any:
        if self.journal is not None and isinstance(reason, NoMetaKernel):
            return super().emit_untyped(target, given, args, reason)
        return self._emit_with_data(target, given, args)

    def _emit_with_data(self, target: Operator, given: dict[str, Any], args: Arguments) -> Any:
        """Run an op whose result, or its shape, depends on what the operands hold."""
        operands = values_in(args.values())
        real = dict(zip(operands, self.reads.fetch(operands)))
        with _torch.plain_dispatch():
            results = run_at_once(target, args, real)
            try:
                types = types_of(results)
            except NeedsData:
                raise refusal(f"{target.name}: its result is no ordinary dense tensor") from None
        tensors = [leaf for leaf in _torch.tree_leaves(results) if isinstance(leaf, Tensor)]
        needs_rule = self._wanted and any(t.is_floating_point() or t.is_complex() for t in tensors)
        is_pinned = not (needs_rule or target.writes or (target.view_of and tensors))
        if operands:
            self.seen_by_python.append(Read.of(target, args, results, is_pinned))
        if is_pinned:
            results = list(kernels.map_tensors(self._constant, results))
            return results[0] if len(results) == 1 else tuple(results) or None
        op = Op(target, args, new_values(types), self.builder.origin)
        for value in op.defined:
            value.stop_gradient = not self._tracking
        self.builder.ops.append(op)
        offsets = [
            start_of(t) - start_of(real[args[target.view_of]]) for t in tensors if target.view_of
        ]
        return self.deliver(target, given, op.results, offsets)


def check_unchanged(exposed: Tensor, copy: Tensor) -> None:
    with _torch.plain_dispatch():
        if not torch.allclose(exposed, copy, rtol=0, atol=0, equal_nan=True):
            raise refusal(
                "a tensor whose memory was changed through a NumPy array",
                "Change a copy of the array instead.",
            )
