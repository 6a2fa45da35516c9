"""Catches what a forward can do to tensors without dispatching an op."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowtide import _torch
from lowtide.ir import Origin, Value, operator, primitives
from lowtide.record.origins import refusal
from lowtide.record.placeholder import Binding, Placeholder, start_of
from lowtide.record.recorder import Recorder
from lowtide.record.seen import Read

_ITSELF = operator("aten.alias")
_PROPERTY: Any = vars(_torch.TensorBase)


class Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.inspected_nodes: dict[Any, Origin] = {}
        """The nodes that Python got hold of, and may have put hooks on."""
        self.exposed: list[tuple[Tensor, Tensor]] = []
        """Real tensors that NumPy could write to, each with what it held."""
        self._retaining: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handle = _HANDLERS.get(func)
        if handle is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        self._recorder.prepare_op()
        return handle(self, func, *args, **kwargs or {})

    # Reads

    def _contents(self, tensor: Tensor) -> Tensor:
        recorder = self._recorder
        if type(tensor) is not Placeholder and (
            _torch.has_own_dispatch(type(tensor)) or tensor.layout != torch.strided
        ):
            return tensor
        value = recorder.data(tensor)
        (real,) = recorder.reads.fetch([value])
        recorder.seen_by_python.append(Read.of(_ITSELF, {"self": value}, [real]))
        return real

    def _read(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        real = self._contents(tensor)
        with _torch.plain_dispatch():
            return func(real, *args, **kwargs)

    def _expose(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """NumPy gets a copy. A write to it is refused if the step could have noticed."""
        real = self._contents(tensor)
        storage = self._recorder.binding(tensor).storage
        with _torch.plain_dispatch():
            shared = real.clone()
            storage.exposed = (shared, real)
            self._recorder.inputs.born_bytes += 2 * real.nbytes
            if storage.is_real:
                self.exposed.append(storage.exposed)
            return func(shared.detach().requires_grad_(tensor.requires_grad), *args, **kwargs)

    def _deepcopy(self, func: Any, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        if not tensor.is_leaf:
            return func(tensor, memo)  # Raises PyTorch's own error.
        memo[id(tensor)] = duplicate = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if type(tensor) is not Placeholder:
            vars(duplicate).update(copy.deepcopy(vars(tensor), memo))
        return duplicate

    # `.data`

    def _get_data(self, func: Any, tensor: Tensor) -> Tensor:
        data = func(tensor)
        if type(data) is Placeholder:
            data.binding.hidden = True
        return data

    def _set_data(self, func: Any, tensor: Tensor, new: Tensor) -> None:
        recorder = self._recorder
        old: Value | None
        if type(tensor) is Placeholder:
            old = recorder.data(tensor)
            if (new.dtype, new.device) != (tensor.dtype, tensor.device):
                raise refusal("an assignment to .data that changes an activation's dtype or device")
            binding = Binding(recorder.binding(new).storage, recorder.data(new))
            binding.carrier = tensor.binding.carrier
            recorder.rebind(tensor, binding, start_of(new))
        else:
            known = recorder.inputs.known(tensor)
            old = recorder.data(tensor) if known else None
            real = self._contents(new)
            before = recorder.inputs.retire(tensor)
            recorder.rollback.add(lambda: func(tensor, before))
            with _torch.plain_dispatch():
                func(tensor, real)
            if type(new) is Placeholder and not new.binding.storage.is_real:
                recorder.inputs.note_born(real)
                new.binding = Binding(recorder.binding(tensor).storage, recorder.data(tensor))
                recorder.rebind(new, new.binding, start_of(tensor))
        if old and old.type == (latest := recorder.data(tensor)).type:
            recorder.builder.call(primitives.overwritten, old, latest)

    def _set_grad(self, func: Any, tensor: Tensor, gradient: Tensor | None) -> None:
        if type(gradient) is Placeholder:
            raise refusal("an assignment to .grad inside the forward")
        func(tensor, gradient)

    # Hooks

    def _hook_gradient(self, tensor: Tensor, callback: Callable[[Tensor], list[Tensor]]) -> None:
        recorder = self._recorder
        has_node = tensor.grad_fn is not None  # This brings an outdated view's node up to date.
        recorder.prepare_op()
        carrier = recorder.gradients.carrier(tensor)
        if has_node:
            recorder.gradients.link(tensor, carrier)
        recorder.builder.call(primitives.hook, carrier, recorder.add_callback(callback))

    def _register_hook(self, func: Any, tensor: Tensor, hook: Callable[..., Any]) -> Any:
        handle = func(tensor, hook)
        if type(tensor) is not Placeholder and id(tensor) not in self._recorder.gained_history:
            self._recorder.rollback.add(handle.remove)
            return handle  # Autograd calls it when the gradient is delivered.
        hooks = _torch.tensor_hooks(tensor)

        def call(gradient: Tensor) -> list[Tensor]:
            changed = hook(gradient) if handle.id in hooks else None
            return [gradient if changed is None else changed]

        self._hook_gradient(tensor, call)
        return handle

    def _retain_grad(self, func: Any, tensor: Tensor) -> None:
        """Autograd's own would pin the placeholder, which could then never be made real."""
        if type(tensor) is not Placeholder or tensor.is_leaf:
            func(tensor)
        elif id(tensor) not in self._retaining:
            self._retaining[id(tensor)] = tensor
            tensor.register_hook(_refuse_retention)

    def _retains_grad(self, func: Any, tensor: Tensor) -> bool:
        return id(tensor) in self._retaining or func(tensor)

    def hook_retained(self) -> None:
        """Called last: `.grad` is that of a tensor's final contents, after all its other hooks."""
        for tensor in list(self._retaining.values()):
            if tensor.requires_grad:
                self._hook_gradient(tensor, partial(_retain, weakref.ref(tensor)))

    def _get_node(self, func: Any, tensor: Tensor) -> Any:
        node = func(tensor)
        if type(tensor) is Placeholder and node is not None:
            self.inspected_nodes[node] = self._recorder.builder.origin
        return node

    def _backward(self, func: Any, *args: Any, **kwargs: Any) -> None:
        raise refusal(
            "a call of backward() inside the step",
            "Return the loss, or use torch.autograd.grad for gradients that the forward needs.",
        )

    # Control flow

    def _cond(self, func: Any, predicate: Any, then: Any, otherwise: Any, operands: Any) -> Any:
        with self:
            return (then if predicate else otherwise)(*operands)

    def _while_loop(self, func: Any, test: Any, body: Any, carried: Any, constant: Any) -> Any:
        with self:
            while test(*carried, *constant):
                carried = body(*carried, *constant)
        return tuple(carried)


def _retain(reference: weakref.ref[Tensor], gradient: Tensor) -> list[Tensor]:
    if (tensor := reference()) is not None:
        tensor.grad = gradient.clone()
    return [gradient]


def _refuse_retention(_: Tensor) -> None:
    raise refusal(
        "retain_grad() on a tensor that a gradient taken inside the forward passes through",
        "Use Tensor.register_hook.",
    )


_HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.tolist: Interceptor._read,
    Tensor.__repr__: Interceptor._read,
    Tensor.__format__: Interceptor._read,
    Tensor.__reduce_ex__: Interceptor._read,
    Tensor.numpy: Interceptor._expose,
    Tensor.__array__: Interceptor._expose,
    Tensor.__dlpack__: Interceptor._expose,
    Tensor.__deepcopy__: Interceptor._deepcopy,
    _PROPERTY["data"].__get__: Interceptor._get_data,
    _PROPERTY["data"].__set__: Interceptor._set_data,
    _PROPERTY["grad"].__set__: Interceptor._set_grad,
    _PROPERTY["_grad"].__set__: Interceptor._set_grad,
    _PROPERTY["grad_fn"].__get__: Interceptor._get_node,
    _PROPERTY["retains_grad"].__get__: Interceptor._retains_grad,
    Tensor.register_hook: Interceptor._register_hook,
    Tensor.retain_grad: Interceptor._retain_grad,
    Tensor.backward: Interceptor._backward,
    torch.autograd.backward: Interceptor._backward,
    torch.ops.higher_order.cond: Interceptor._cond,
    torch.ops.higher_order.while_loop: Interceptor._while_loop,
}
