"""Llamas with random weights, their padded batches, and Trainers for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import peft
import torch
import transformers as hf
from torch import Tensor, nn

import lowtide.hf

RUNNERS = ("eager", "checkpointing", "lowtide")
BUDGET = "80%"
"""The gradients alone take over 70% of the 8B model's step."""
LENGTH = 1024
"""Of the longest batch at full size."""


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    is_tied: bool

    def narrow(self) -> Shape:
        """The same ops, on tensors so small that their kernels take next to no time."""
        return self._replace(width=16, hidden=48, heads=2, key_heads=1, vocabulary=96)


SHAPES = {
    "1B": Shape(16, 2048, 8192, 32, 8, 128256, True),
    "8B": Shape(32, 4096, 14336, 32, 8, 128256, False),
}


def llama(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    config = hf.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.is_tied,
        use_cache=False,
    )
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def with_adapters(model: nn.Module) -> nn.Module:
    rank = min(16, model.config.hidden_size // 8)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def in_4_bits(model: nn.Module) -> nn.Module:
    """What `from_pretrained` does with `load_in_4bit`, which would need a checkpoint."""
    import bitsandbytes as bnb

    for name, old in list(model.model.named_modules()):
        if isinstance(old, nn.Linear):
            sizes, weight = (old.in_features, old.out_features), old.weight.detach()
            new = bnb.nn.Linear4bit(*sizes, False, weight.dtype, quant_type="nf4", device="meta")
            packed = bnb.nn.Params4bit(weight, False, None, 64, False, "nf4", module=new)
            new.weight = packed.to(weight.device)
            model.model.set_submodule(name, new)
    model.is_loaded_in_4bit = True
    return model


TUNINGS = {
    "full": lambda model: model,
    "LoRA": with_adapters,
    "QLoRA": lambda model: with_adapters(in_4_bits(model)),
}


def padded(samples: int, length: int, vocabulary: int) -> dict[str, Tensor]:
    """The first sample has this length, and the last about half of it."""
    ids = torch.randint(vocabulary, (samples, length))
    mask = torch.arange(length) < torch.linspace(length, length // 2, samples)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def trainer(
    runner: str, model: nn.Module, folder: str, logging_steps: int, **options: object
) -> hf.Trainer:
    """A Trainer with its defaults, in bf16, on the model's device. `options` are lowtide's."""
    args = hf.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        bf16=True,
        use_cpu=model.device.type == "cpu",
        dataloader_pin_memory=model.device.type == "cuda" and bool(torch.version.cuda),
        logging_steps=logging_steps,
        save_strategy="no",
        disable_tqdm=True,
    )
    if model.device.type == "cuda":  # Or Trainer would use DataParallel on a second GPU.
        args._n_gpu, args._setup_devices = 1, model.device
    if runner == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if runner == "lowtide":
        made = lowtide.hf.Trainer(model, args, _only, memory=BUDGET, **options)
    else:
        made = hf.Trainer(model, args, _only)
    made.remove_callback(hf.PrinterCallback)
    return made


def _only(batches: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return batches[0]


def train(trainer: hf.Trainer, samples: int, lengths: Iterable[int]) -> None:
    """One step for each length. Each row of the data set is a whole batch."""
    torch.manual_seed(0)
    vocabulary = trainer.model.config.vocab_size
    trainer.train_dataset = [padded(samples, length, vocabulary) for length in lengths]
    trainer.train()
