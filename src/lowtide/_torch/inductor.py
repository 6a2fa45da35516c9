"""Inductor's private names. It takes seconds to import, so each function imports its own."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor

_INDUCTOR_SETTINGS = {
    "fallback_random": True,
    "emulate_precision_casts": True,  # A model may count on a rounding, as fake quantisation does.
    "benchmark_harness": False,
    "size_asserts": False,  # The generated step already checks every kernel's types.
    "triton.autotune_pointwise": False,  # Tuning allocates, and picks by timings.
    "deterministic": True,
}
_SLOW_IMPORT = "from torch._inductor.select_algorithm import extern_kernels\n"
"""Every generated module has this line, which takes a second even if all kernels are cached."""


def import_inductor() -> None:
    """Import Inductor's lazy modules up front. Racing threads could see one half imported."""
    for name in ("codecache", "async_compile"):
        importlib.import_module(f"torch._inductor.{name}")


def inductor_source(
    function: Callable[..., list[Tensor]],
    examples: Callable[[list[Any]], tuple[list[Tensor], list[Any]]],
    sizes: Sequence[int],
) -> str:
    """Source of a module whose `call` is `function`, on a list of sizes and then of tensors.

    `examples` takes symbols for the sizes, and gives such tensors and the results' strides. The
    source's first line is the condition under which it holds for other `sizes`.
    """
    from torch._dynamo.source import ConstantSource
    from torch._inductor import compile_fx, config, decomposition
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    def symbol(at: int, size: int) -> Any:
        source = ConstantSource(f"size{at}")
        name = shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return shapes.create_symintnode(name, hint=size, source=source)

    shapes = ShapeEnv()
    mode = fake_tensor.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    with config.patch(_INDUCTOR_SETTINGS), torch.no_grad():
        with mode:
            symbols = [symbol(at, size) for at, size in enumerate(sizes)]
            tensors, strides = examples(symbols)
            inputs = [*symbols, *tensors]
            module = make_fx(function, decomposition.select_decomp_table())(*inputs)
        module.graph.eliminate_dead_code()
        compile_fx.view_to_reshape(module)
        (output,) = module.graph.find_nodes(op="output")
        output.meta["user_visible_output_idxs"] = list(range(len(strides)))
        output.meta["original_output_strides"] = strides
        with V.set_fake_mode(mode), DebugContext():
            graph = GraphLowering(module, inputs, shapes, is_inference=True)
            with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
                graph.run(*inputs)
                source = graph.codegen()[0].value
    if "extern_kernels." not in source:
        source = source.replace(_SLOW_IMPORT, "")
    return f"# {(symbols and shapes.produce_guards_expression(symbols)) or True}\n{source}"


def inductor_guard(source: str) -> Callable[[Sequence[int]], bool]:
    """The test of whether an `inductor_source` holds for other sizes."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    condition = compile(source[2 : source.index("\n")], "<guard>", "eval")
    return lambda sizes: eval(
        condition, SYMPY_INTERP, {"L": {f"t{i}": n for i, n in enumerate(sizes)}}
    )


def load_inductor_source(source: str) -> Callable[[list[Any]], Any]:
    """Compiles the kernels, unless Inductor's own cache has them."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(source).call
