"""Facts about ATen's operators that their schemas leave out or get wrong.

Each entry sets fields of `Operator` for the overloads that it names, or for all of an op's. The
conformance suite audits them against the real kernels. An `adapter` wraps the kernel instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lowtide import _torch
from lowtide.ir import cudnn
from lowtide.ir.operators import Arguments, IndexRange, Work
from lowtide.ir.ssa import values_in
from lowtide.ir.types import CPU, TensorType

DECLARED: dict[str, dict[str, Any]] = defaultdict(dict)
NO_REDUCTION, MEAN, SUM = range(3)
"""The values of a loss's `reduction`."""
COLLECTIVE_NAMESPACES = frozenset(
    "c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor symm_mem".split()  # noqa: SIM905
)
"""Namespaces of collectives, whose schemas declare neither their writes nor that ranks wait."""


def _declare(names: str, library: str = "aten", **facts: Any) -> None:
    for name in names.split():
        DECLARED[f"{library}.{name}"].update(facts)


def _running_statistics(args: Arguments) -> tuple[str, ...]:
    return ("running_mean", "running_var") if args.get("training", True) else ()


def _input_unless_weight_gradient(args: Arguments) -> tuple[str, ...]:
    return () if args["output_mask"][1] else ("input",)


# Aliases and writes

_declare("_unsafe_view unsafe_split unsafe_split_with_sizes", view_of="self")
_declare(
    "view.default _unsafe_view t transpose.int permute expand squeeze unsqueeze alias detach",
    restrides=True,
)
_declare(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats "
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
    writes=_running_statistics,
)
_declare("mkldnn_rnn_layer_backward", writes=("workspace",))
_declare("_cudnn_rnn_backward miopen_rnn_backward", writes=("reserve",))
_declare("_cudnn_rnn miopen_rnn", writes=("dropout_state",))

# Types

_declare("_ctc_loss.Tensor", sized_without="log_probs")


def _grouped_product(self: Any, mat2: Any, offs: Any = None, **options: Any) -> tuple[TensorType]:
    """The result type of `_grouped_mm`, whose meta kernel accepts only bfloat16."""
    left, right, dtype = self.type, mat2.type, options.get("out_dtype") or self.type.dtype
    groups = {4: offs and offs.type.shape, 5: (), 6: left.shape[:1]}[len(left.shape + right.shape)]
    rows, columns, aligned = (*groups, left.shape[-2]), right.shape[-1], 16 // dtype.itemsize
    padded = TensorType.contiguous((*rows, -(-columns // aligned) * aligned), dtype, left.device)
    return (padded._replace(shape=(*rows, columns)),)


def _mixes_precisions_on_cpu(args: Arguments) -> bool:
    types = [value.type for value in values_in(args.values())]
    return types[0].device == CPU and len({type.dtype for type in types}) > 1


def _gru_cell(hx: Any, **_: Any) -> tuple[TensorType, TensorType]:
    rows, width = hx.type.shape
    return hx.type.packed(), hx.type._replace(shape=(rows, 5 * width)).packed()


def _gru_cell_backward(grad_hy: Any, has_bias: bool, **_: Any) -> tuple[TensorType | None, ...]:
    rows, width = grad_hy.type.shape
    gates, bias = (
        grad_hy.type._replace(shape=s).packed() for s in ((rows, 3 * width), (3 * width,))
    )
    return gates, gates, grad_hy.type.packed(), *[bias if has_bias else None] * 2


def _sums_in_float64_too(args: Arguments, types: tuple[Any, ...]) -> tuple[Any, ...]:
    """The meta kernel of torch 2.11 gives float32 whatever the queries' dtype."""
    mixed, sums = types
    return mixed, sums._replace(dtype=torch.promote_types(mixed.dtype, torch.float32))


@cache
def _fft_s_meta_kernel_is_wrong() -> bool:
    """Whether it ignores the order in which the kernel lays out the axes, as in torch 2.11."""
    with _torch.plain_dispatch():
        signals = [torch.zeros(2, 3, 4, dtype=torch.cfloat, device=d) for d in ("cpu", "meta")]
        return len({torch.fft.fftn(x.permute(2, 1, 0)).stride() for x in signals}) > 1


def _fft_may_be_mistyped(args: Arguments) -> bool:
    """Along the last axis of a contiguous signal, the result is contiguous too."""
    signal = args["self"].type
    is_plain = signal.is_contiguous and tuple(args["dim"]) == (len(signal.shape) - 1,)
    return not is_plain and _fft_s_meta_kernel_is_wrong()


_declare("_scaled_dot_product_flash_attention_for_cpu", retype=_sums_in_float64_too)
_declare("_fft_c2c _fft_r2c _fft_c2r", sized_by_kernel=_fft_may_be_mistyped)
_declare("_thnn_fused_gru_cell.default", result_types=_gru_cell)
_declare("_thnn_fused_gru_cell_backward.default", result_types=_gru_cell_backward)
_declare("cudnn_batch_norm _batch_norm_with_update _batch_norm_no_update", reserve=3)
_declare("_grouped_mm", result_types=_grouped_product)
_declare(  # Those of `SyncBatchNorm` have no meta kernels.
    "batch_norm_stats batch_norm_gather_stats_with_counts batch_norm_elemt "
    "batch_norm_backward_reduce batch_norm_backward_elemt",
    sized_by_kernel=lambda args: True,
)
_declare("mkldnn_rnn_layer mkldnn_rnn_layer_backward", sized_by_kernel=lambda args: True)
_declare(
    "native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward "
    "native_batch_norm native_batch_norm_backward",
    sized_by_kernel=_mixes_precisions_on_cpu,
)

# Strides. They affect results: they order a dropout mask, and decide whether `reshape` copies.


def _strides_on_cpu(names: str, rule: Callable[[TensorType, TensorType], tuple[int, ...]]) -> None:
    """Correct these ops' CPU strides to `rule(first operand's type, first result's type)`."""

    def retype(args: Arguments, types: tuple[Any, ...]) -> tuple[Any, ...]:
        operands, first = values_in(args.values()), types[0]
        if not operands or first.device != CPU:
            return types
        right = first._replace(strides=rule(operands[0].type, first))
        return tuple(right if kind == first else kind for kind in types)

    _declare(names, retype=retype)


def _in_the_suggested_format(operand: TensorType, result: TensorType) -> tuple[int, ...]:
    return result.in_format(operand.suggested_format).strides


def _in_the_operand_s_format(operand: TensorType, result: TensorType) -> tuple[int, ...]:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(operand.shape))
    for memory_format in filter(None, (torch.contiguous_format, last)):
        if operand.same_layout(operand.in_format(memory_format)):
            return result.in_format(memory_format).strides
    return _in_the_suggested_format(operand, result)


_strides_on_cpu(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_batch_norm_with_update _batch_norm_no_update",
    _in_the_operand_s_format,
)
_strides_on_cpu("max_unpool2d channel_shuffle", _in_the_suggested_format)
_strides_on_cpu("reflection_pad3d replication_pad3d", _in_the_suggested_format)
_strides_on_cpu("log_sigmoid_forward normal", lambda operand, result: result.packed().strides)
_strides_on_cpu(
    "binary_cross_entropy index_fill",
    lambda operand, result: result.shape and operand.dense().strides,
)

# Slots read for their shape alone

_declare(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_empty_strided new_zeros new_ones new_full "
    "fill_ zero_ copy_ bernoulli_ uniform_ normal_ exponential_ random_ cauchy_ log_normal_ "
    "geometric_ nll_loss_backward nll_loss2d_backward max_pool2d_with_indices_backward "
    "max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward "
    "avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
    "_adaptive_avg_pool3d_backward reflection_pad1d_backward reflection_pad2d_backward "
    "reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward "
    "replication_pad3d_backward",
    shape_only=("self",),
)
_declare("convolution_backward", shape_only=_input_unless_weight_gradient)

_declare("empty empty_like empty_strided new_empty new_empty_strided", leaves_unset=True)

# Indices that the kernel checks


def _rows_of_the_table(args: Arguments) -> list[IndexRange]:
    return [IndexRange(args["indices"], 0, args["weight"].type.shape[0])]


def _along_dim(args: Arguments) -> list[IndexRange]:
    return [IndexRange(args["index"], 0, (args["self"].type.shape or (1,))[args["dim"]])]


def _one_for_each_axis(args: Arguments) -> list[IndexRange]:
    if any(index and index.type.dtype.itemsize == 1 for index in args["indices"]):
        return []  # A mask stands for several axes, and cannot be out of range.
    pairs = zip(args["indices"], args["self"].type.shape)
    return [IndexRange(index, -size, size) for index, size in pairs if index]


def _classes(args: Arguments) -> list[IndexRange]:
    shape = args["self"].type.shape
    return [IndexRange(args["target"], 0, shape[min(len(shape) - 1, 1)], args["ignore_index"])]


_declare("embedding _embedding_bag _embedding_bag_forward_only", index_range=_rows_of_the_table)
_declare(
    "gather index_select scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ "
    "index_add index_add_ index_copy index_copy_",
    index_range=_along_dim,
)
_declare("index.Tensor index_put index_put_ _index_put_impl_", index_range=_one_for_each_axis)
_declare("nll_loss_forward nll_loss2d_forward", index_range=_classes)

_declare(
    "sum mean amax amin max min argmax argmin any all cumsum sort topk histc roll flip repeat tril "
    "triu take put put_ index_fill index_fill_ searchsorted bucketize isin bernoulli_ random_ "
    "nll_loss2d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
    "adaptive_max_pool2d_backward adaptive_max_pool3d_backward "
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward "
    "_scaled_dot_product_efficient_attention_backward",
    takes_zeros=True,
)


def _even_groups(args: Arguments) -> dict[str, torch.Tensor]:
    """Offsets that share the work evenly, in multiples that keep each group's start aligned."""
    if not (offsets := args.get("offs")):
        return {}
    left, right = args["self"].type.shape, args["mat2"].type.shape
    total = right[-1] if len(left) == 3 else left[0] if len(right) == 3 else left[1]
    (groups,), kind = offsets.type.shape, offsets.type
    ends = [total * (at + 1) // groups // 16 * 16 for at in range(groups)]
    return {"offs": torch.tensor(ends, dtype=kind.dtype, device=kind.device)}


_declare("_grouped_mm", dummies=_even_groups, takes_zeros=True, work=Work.GROUPED_MATMUL)

# Devices


def _seed_on_the_host(args: Arguments, types: tuple[Any, ...]) -> tuple[Any, ...]:
    """Outside a graph capture, CUDA's kernel gives its seed and offset as CPU scalars."""
    if torch.version.hip:
        return types
    return (*types[:2], *(kind._replace(device=CPU) for kind in types[2:4]), *types[4:])


_declare(
    "_scaled_dot_product_efficient_attention _efficient_attention_forward", retype=_seed_on_the_host
)
_declare("_to_copy", any_device=("self",))
_declare("copy_ copy", any_device=("src",))
_declare("index index_put index_put_ _index_put_impl_", any_device=("indices",))


_declare(
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward",
    adapter=cudnn.with_aligned_operands,
    more_workspace=cudnn.bytes_of_aligned_copies,
)


def saves_running_statistics(device: torch.device) -> bool:
    """Whether batch norm returns its mean and scale in evaluation too, and not empty tensors."""
    return device.type == "cuda"


@cache
def multiplies_into(wide: torch.dtype, narrow: torch.dtype, device: torch.device) -> bool:
    """Whether `addmm` has a kernel for `narrow` factors with a `wide` `out_dtype`."""
    total, factor = (torch.zeros(8, 8, dtype=dtype, device=device) for dtype in (wide, narrow))
    try:
        torch.addmm(total, factor, factor, out_dtype=wide, out=total)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def drops_out_like_bernoulli(device: torch.device) -> bool:
    """Whether `native_dropout` draws the mask that `bernoulli_` would."""
    return device.type == "cpu"


# Randomness

_declare(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    draws=lambda args: args["dropout_p"] > 0,
)
_declare(
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward",
    draws=False,
)
_declare("_cudnn_rnn", draws=False)

# Linearity

_declare(
    "add add_ sub sub_ rsub neg sum mean cat stack clone _to_copy copy_ constant_pad_nd",
    affine="in all",
)
_declare("mul mul_ mm bmm dot", affine="in each")
_declare("div.Tensor div.Scalar div_.Tensor div_.Scalar", affine="in the first")

# Working in place

_declare(
    "add sub rsub mul div neg pow abs exp log sqrt rsqrt reciprocal sin cos erf clamp clamp_min "
    "addcmul addcdiv where masked_fill relu threshold_backward gelu gelu_backward silu "
    "silu_backward tanh tanh_backward sigmoid sigmoid_backward leaky_relu leaky_relu_backward "
    "hardtanh_backward",
    single_pass=True,
)
# In half precision, the in-place overload alone rounds the scalar.
_declare("mul.Scalar", single_pass=False)
_declare("mul_.Scalar", pointwise=False)
_declare("_softmax _safe_softmax _log_softmax", rowwise=("self",))
_declare("_softmax_backward_data _log_softmax_backward_data", rowwise=("grad_output", "output"))

# Workspaces that depend on the operands' data, which a run on dummy inputs does not show


def _indices_of_masks(args: Arguments) -> int:
    indices = [index.type for index in args["indices"] if index]
    masks = [kind for kind in indices if kind.dtype.itemsize == 1]
    is_fill = len(indices) == 1 and args["values"].type.numel == 1 and not args.get("accumulate")
    return 0 if is_fill else sum(8 * len(mask.shape) * mask.numel for mask in masks)


def _prefix_sums(args: Arguments) -> int:
    return 16 * torch.broadcast_shapes(args["self"].type.shape, args["mask"].type.shape).numel()


def _per_element(nbytes: int, *slots: str) -> Callable[[Arguments], int]:
    return lambda args: nbytes * sum(value.type.numel for value in values_in(map(args.get, slots)))


_declare("index_put index_put_ _index_put_impl_", more_workspace=_indices_of_masks)
_declare("masked_select", more_workspace=_prefix_sums)
_declare("masked_scatter_backward", more_workspace=_per_element(24, "grad_output"))
_declare("isin", more_workspace=_per_element(40, "elements", "test_elements"))
_declare(
    "_embedding_bag_backward _embedding_bag_dense_backward",
    more_workspace=lambda args: _per_element(16, "grad", "bag_size")(args) * (args["mode"] == 2),
)

# Cost

_declare(
    "hardtanh_backward leaky_relu_backward elu_backward softplus_backward hardswish "
    "hardswish_backward hardsigmoid_backward mish_backward",
    pointwise=True,
)
_declare("mm addmm bmm baddbmm", work=Work.MATMUL)
_declare(
    "gemm_4bit gemv_4bit int8_linear_matmul int8_scaled_mm int8_mixed_scaled_mm",
    library="bitsandbytes",
    work=Work.QUANTIZED_MATMUL,
)
_declare("convolution convolution_backward", work=Work.CONVOLUTION)
_declare(
    "_to_copy copy_ cat stack empty empty_like full full_like zeros zeros_like ones ones_like "
    "new_zeros new_empty new_ones new_full fill_ zero_ arange scalar_tensor constant_pad_nd "
    "embedding embedding_dense_backward slice_backward select_backward _softmax _log_softmax "
    "_softmax_backward_data _log_softmax_backward_data nll_loss_forward nll_loss_backward",
    work=Work.STREAM,
)
