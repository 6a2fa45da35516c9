"""The models and batches on which memory and speed are compared. Sized for two CPU cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers as hf
from torch import nn


@dataclass
class Workload:
    model: nn.Module
    batch: dict[str, Any]

    def step(self, module: Callable[..., Any] | None = None) -> torch.Tensor:
        """Run forward and backward once, keeping nothing of the output but the loss."""
        loss = (module or self.model)(**self.batch)["loss"]
        loss.backward()
        return loss.detach()


def _tokens(vocab: int, *shape: int) -> torch.Tensor:
    return torch.randint(1, vocab, shape)


def _causal(model: nn.Module, *shape: int) -> Workload:
    ids = _tokens(model.config.vocab_size, *shape)
    return Workload(model, {"input_ids": ids, "labels": ids, "use_cache": False})


def gpt() -> Workload:
    """GPT-2 with dropout: attention matrices dominate."""
    config = hf.GPT2Config(
        n_embd=256, n_layer=8, n_head=4, vocab_size=8192, bos_token_id=0, eos_token_id=0
    )
    return _causal(hf.GPT2LMHeadModel(config), 4, 512)


def llama() -> Workload:
    """Llama with a 32k vocabulary: the logits dominate."""
    config = hf.LlamaConfig(
        hidden_size=256, intermediate_size=688, num_hidden_layers=8, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=32000, tie_word_embeddings=True,
    )  # fmt: skip
    return _causal(hf.LlamaForCausalLM(config), 4, 512)


def long() -> Workload:
    """One long sequence: there is no batch to cut, so gradient accumulation cannot help."""
    config = hf.LlamaConfig(
        hidden_size=256, intermediate_size=1024, num_hidden_layers=6, num_attention_heads=4,
        vocab_size=8192,
    )  # fmt: skip
    return _causal(hf.LlamaForCausalLM(config), 1, 2048)


def experts() -> Workload:
    """A mixture of experts with a balancing loss: each token's rows in its experts dominate."""
    config = hf.Qwen3MoeConfig(
        hidden_size=128, moe_intermediate_size=128, num_experts=8, num_experts_per_tok=4,
        num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, head_dim=32,
        vocab_size=8192, output_router_logits=True,
    )  # fmt: skip
    return _causal(hf.Qwen3MoeForCausalLM(config), 8, 512)


def hybrid() -> Workload:
    """Three layers with the gated delta rule to one with attention, as in Qwen3.5."""
    config = hf.Qwen3_5TextConfig(
        hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4,
        num_key_value_heads=2, head_dim=64, linear_num_key_heads=4, linear_num_value_heads=4,
        linear_key_head_dim=64, linear_value_head_dim=64, vocab_size=8192,
    )  # fmt: skip
    return _causal(hf.Qwen3_5ForCausalLM(config), 8, 512)


def vit() -> Workload:
    """A vision transformer: identical blocks and a small head, checkpointing's best case."""
    config = hf.ViTConfig(
        hidden_size=192, intermediate_size=768, num_hidden_layers=12, num_attention_heads=3,
        num_labels=100,
    )  # fmt: skip
    batch = {"pixel_values": torch.randn(16, 3, 224, 224), "labels": _tokens(100, 16)}
    return Workload(hf.ViTForImageClassification(config), batch)


def t5() -> Workload:
    """An encoder-decoder: every decoder layer reads the encoder's output."""
    config = hf.T5Config(
        d_model=256, d_ff=1024, d_kv=64, num_heads=4, num_layers=4, vocab_size=8192,
        decoder_start_token_id=0,
    )  # fmt: skip
    batch = {
        "input_ids": _tokens(8192, 8, 256),
        "labels": _tokens(8192, 8, 128),
        "use_cache": False,
    }
    return Workload(hf.T5ForConditionalGeneration(config), batch)


def resnet() -> Workload:
    """ResNet-50: batch norm, and blocks of very different sizes."""
    batch = {"pixel_values": torch.randn(8, 3, 224, 224), "labels": _tokens(100, 8)}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=100))
    for name, weight in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            nn.init.constant_(weight, 0.1)  # At 1, rounding alone moves the gradients by 6%.
    return Workload(model, batch)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        pairs = list(pairwise(widths))[::-1]
        self.up = nn.ModuleList(self._block(skip + deep, skip) for skip, deep in pairs)
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(source: int, width: int) -> nn.Sequential:
        return nn.Sequential(
            nn.Conv2d(source, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU(),
        )  # fmt: skip

    def forward(self, image: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        skips, x = [], image
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([skips.pop(), nn.functional.interpolate(x, scale_factor=2)], 1))
        return {"loss": nn.functional.cross_entropy(self.head(x), labels)}


def unet() -> Workload:
    """A U-Net: long skip connections, so the graph is no chain."""
    return Workload(
        UNet(), {"image": torch.randn(6, 3, 256, 256), "labels": _tokens(4, 6, 256, 256)}
    )


def distilgpt2() -> Workload:
    """The pretrained distilgpt2, fully fine-tuned."""
    return _causal(hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), 2, 512)


def lora() -> Workload:
    """The pretrained SmolLM2-135M, frozen, with LoRA adapters, on one sequence."""
    import peft

    base = hf.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return _causal(peft.get_peft_model(base, config), 1, 1024)


WORKLOADS = {
    each.__name__: each
    for each in (gpt, llama, long, experts, hybrid, vit, t5, resnet, unet, distilgpt2, lora)
}


def load(name: str) -> Workload:
    """Build a workload in training mode; two calls give equal weights and batches."""
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    workload.model.train()
    return workload
