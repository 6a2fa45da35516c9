"""Facts about ATen's operators that their schemas leave out or get wrong.

Each entry sets fields of `Operator` for the overloads that it names, or for all of an op's. The
conformance suite audits them against the real kernels.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from lowtide.ir.operators import Arguments, Work
from lowtide.ir.program import values_in
from lowtide.ir.types import CPU, TensorType

DECLARED: dict[str, dict[str, Any]] = defaultdict(dict)
NO_REDUCTION, MEAN, SUM = range(3)
"""The values of a loss's `reduction`."""


def _declare(names: str, **facts: Any) -> None:
    for name in names.split():
        DECLARED[f"aten.{name}"].update(facts)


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
_declare("_cudnn_rnn_backward", writes=("reserve",))

# Types


def _grouped_product(self: Any, mat2: Any, offs: Any = None, **options: Any) -> tuple[TensorType]:
    """The meta kernel takes bfloat16 alone."""
    left, right, dtype = self.type, mat2.type, options.get("out_dtype") or self.type.dtype
    groups = {4: offs and offs.type.shape, 5: (), 6: left.shape[:1]}[len(left.shape + right.shape)]
    rows, columns, aligned = (*groups, left.shape[-2]), right.shape[-1], 16 // dtype.itemsize
    padded = TensorType.contiguous((*rows, -(-columns // aligned) * aligned), dtype, left.device)
    return (padded._replace(shape=(*rows, columns)),)


def _mixes_precisions_on_cpu(args: Arguments) -> bool:
    types = [value.type for value in values_in(args.values())]
    return types[0].device == CPU and len({type.dtype for type in types}) > 1


_declare("_grouped_mm", result_types=_grouped_product)
_declare("mkldnn_rnn_layer mkldnn_rnn_layer_backward", sized_by_kernel=lambda args: True)
_declare(
    "native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward "
    "native_batch_norm native_batch_norm_backward",
    sized_by_kernel=_mixes_precisions_on_cpu,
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

# Devices

_declare("_to_copy", any_device=("self",))
_declare("copy_ copy", any_device=("src",))
_declare("index index_put index_put_ _index_put_impl_", any_device=("indices",))

# Draws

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

# Cost

_declare(
    "hardtanh_backward leaky_relu_backward elu_backward softplus_backward hardswish "
    "hardswish_backward hardsigmoid_backward mish_backward",
    pointwise=True,
)
_declare("mm addmm bmm baddbmm", work=Work.MATMUL)
_declare("convolution convolution_backward", work=Work.CONVOLUTION)
_declare(
    "_to_copy copy_ cat stack empty empty_like full full_like zeros zeros_like ones ones_like "
    "new_zeros new_empty new_ones new_full fill_ zero_ arange scalar_tensor constant_pad_nd "
    "embedding embedding_dense_backward slice_backward select_backward _softmax _log_softmax "
    "_softmax_backward_data _log_softmax_backward_data nll_loss_forward nll_loss_backward",
    work=Work.STREAM,
)
