"""Models of diffusers, timm and bitsandbytes from tiny configs. `make libraries` installs those."""

from __future__ import annotations

import importlib
import importlib.util
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from conformance import Outcome, device

BATCH = 3


def _let_torchvision_load() -> None:
    """PyPI's torchvision finds no kernels beside PyTorch's CPU build, and fails on two schemas."""
    for name in ("nms", "qnms") if torch.version.cuda is None else ():
        with suppress(RuntimeError):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


_let_torchvision_load()
diffusers, peft, timm, zoo = map(
    importlib.import_module, ("diffusers", "peft", "timm", "conformance.zoo")
)


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, target: torch.Tensor, **arguments: object) -> SimpleNamespace:
        return SimpleNamespace(loss=self._loss(self.model(**arguments), target))


def _denoiser(model: nn.Module, adapters: bool = True) -> nn.Module:
    if adapters:
        model.requires_grad_(False)
        config = peft.LoraConfig(
            r=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False
        )
        peft.inject_adapter_in_model(config, model)
    return WithLoss(model, lambda output, noise: F.mse_loss(output.sample, noise))


def _unet():
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=4,
    )
    return _denoiser(model)


def _dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
    return _denoiser(
        diffusers.DiTTransformer2DModel(**sizes, sample_size=16, num_embeds_ada_norm=10)
    )


def _flux():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
    widths = {"in_channels": 4, "joint_attention_dim": 12, "pooled_projection_dim": 12}
    return _denoiser(
        diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **widths)
    )


def _vae():
    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 16),
        norm_num_groups=4,
    )
    return _denoiser(model, adapters=False)


def _classifier(name: str, **sizes: object):
    model = timm.create_model(name, num_classes=5, drop_path_rate=0.2, **sizes)
    return WithLoss(model, F.cross_entropy)


def _quantized_llama(**options: object):
    import tempfile

    import transformers as hf

    with tempfile.TemporaryDirectory() as folder:
        zoo.build("llama").save_pretrained(folder)
        config = hf.BitsAndBytesConfig(**options)
        base = hf.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map=device()
        )
    return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))


def _latents(name: str, *shape: int):
    return {name: torch.randn(BATCH, *shape), "target": torch.randn(BATCH, *shape)}


def _steps():
    return {"timestep": torch.randint(10, (BATCH,))}


def _text():
    return {"encoder_hidden_states": torch.randn(BATCH, 7, 12)}


def _flux_batch():
    places = {"img_ids": torch.randn(64, 3), "txt_ids": torch.randn(7, 3)}
    pooled = {"pooled_projections": torch.randn(BATCH, 12), "timestep": torch.rand(BATCH)}
    return _latents("hidden_states", 64, 4) | _text() | places | pooled


def _images():
    return {"x": torch.randn(BATCH, 3, 32, 32), "target": torch.randint(5, (BATCH,))}


_SWIN = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2)}
MODELS = {
    "unet": (_unet, lambda: _latents("sample", 4, 16, 16) | _steps() | _text()),
    "dit": (
        _dit,
        lambda: (
            _latents("hidden_states", 4, 16, 16) | _steps() | {"class_labels": torch.arange(BATCH)}
        ),
    ),
    "flux": (_flux, _flux_batch),
    "vae": (_vae, lambda: _latents("sample", 3, 32, 32) | {"sample_posterior": True}),
    "swin": (partial(_classifier, "swin_tiny_patch4_window7_224", **_SWIN), _images),
    "convnext": (
        partial(_classifier, "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
        _images,
    ),
    "llama-4bit": (partial(_quantized_llama, load_in_4bit=True), partial(zoo.batch_for, "llama")),
    "llama-8bit": (partial(_quantized_llama, load_in_8bit=True), partial(zoo.batch_for, "llama")),
}


def names() -> list[str]:
    return list(MODELS)


def check(name: str) -> Outcome:
    make_model, make_batch = MODELS[name]

    def model() -> nn.Module:
        torch.manual_seed(0)
        return make_model().to(device()).train()

    return zoo.compare(
        model, lambda: tree_map_only(torch.Tensor, lambda t: t.to(device()), make_batch())
    )
