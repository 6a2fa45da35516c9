"""Records writes that outlast an op: to real tensors, saved tensors and gradients' histories."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Operator, Value, kernels, operator, primitives
from lowtide.record.origins import PathOf, refusal
from lowtide.record.reading.reads import Evaluator
from lowtide.record.state.rollback import Rollback
from lowtide.record.tensors.placeholder import Binding, Placeholder, Storage, start_of
from lowtide.record.tensors.windows import cut, paste
from lowtide.record.tracking import Tracker

aten = torch.ops.aten
_RESIZE = operator("aten.resize_")


class WriteTracker(Tracker):
    """A `Tracker` that also follows in-place ops and changes of shape as autograd does."""

    def __init__(
        self, evaluate: Evaluator, rollback: Rollback, path_of: PathOf, scratch: int
    ) -> None:
        super().__init__(evaluate, rollback, path_of, scratch)
        self.gained_history: dict[int, Tensor] = {}
        """Real tensors without a gradient that were overwritten by something with one."""
        rollback.add(self.cut_gained_history)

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
