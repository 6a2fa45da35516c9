"""From what the user names to a model on the meta device, and batches for it."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowtide.errors import ArgumentError, LowtideError
from lowtide.sizing import configs
from lowtide.sizing.quantized import quantize

_FUNCTION = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TASKS = ("Seq2SeqLM", "CausalLM", "MaskedLM", "ImageClassification")
_USUAL_LENGTH = 1024


class Subject(NamedTuple):
    """A model to plan for, and how to make its batches."""

    model: nn.Module
    batch: Callable[[int], dict[str, Any]]
    """The arguments for so many samples."""
    samples: int = 1
    length: int | None = None
    tokens: Callable[[int, int], dict[str, Any]] | None = None
    """For a language model, the arguments for so many samples of such a length."""
    positions: int = 0
    """The longest length that the model is made for, if it says."""


def load(
    name: str,
    length: int | None,
    dtype: str | None,
    lora: int | None,
    base: str | None,
    trusts: bool,
) -> Subject:
    if base and not lora:
        raise ArgumentError(f"a base in {base} cannot be trained itself; add --lora")
    kind = getattr(torch, dtype) if dtype else None
    match = None if Path(name).exists() else _FUNCTION.fullmatch(name)
    if match and length:
        raise ArgumentError("--length is for Hugging Face models; a function gives its own batch")
    subject = _built(match[1], match[2], kind) if match else _configured(name, length, kind, trusts)
    if lora:
        with failing_as("cannot add LoRA"), torch.device("meta"):
            import peft

            config = peft.LoraConfig(r=lora, target_modules="all-linear")
            subject = subject._replace(model=peft.get_peft_model(subject.model, config))
    if base:
        quantize(subject.model, int(base.removesuffix("bit")))
    subject.model.train()
    return subject


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turn any error from other people's code into a one-line `ArgumentError`."""
    try:
        yield
    except LowtideError:
        raise
    except Exception as error:
        cause, *more = str(error).strip().splitlines() or [type(error).__name__]
        if isinstance(error, KeyError):
            cause = f"nothing is called {cause}"
        elif cause.endswith(":") and more:
            cause += f" {more[0].strip()[:200]}"
        raise ArgumentError(f"{what}: {cause}") from error


def _built(module: str, function: str, dtype: torch.dtype | None) -> Subject:
    sys.path.insert(0, os.getcwd())
    with failing_as(f"cannot run {module}:{function}"):
        build = getattr(importlib.import_module(module), function)
        with torch.device("meta"):
            made = build()
    match made:
        case (nn.Module() as model, Mapping() as given):
            pass
        case _:
            raise ArgumentError(f"{module}:{function} must return a module and a dict of arguments")
    samples = next((len(t) for t in given.values() if isinstance(t, Tensor) and t.dim()), 1)

    def batch(count: int) -> dict[str, Any]:
        def resized(tensor: Tensor) -> Tensor:
            shape = (count, *tensor.shape[1:]) if tensor.shape[:1] == (samples,) else tensor.shape
            kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            return _blank(shape, kind)

        return {key: resized(t) if isinstance(t, Tensor) else t for key, t in given.items()}

    return Subject(model.to(dtype) if dtype else model, batch, samples)


def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A stand-in argument. Untouched floats take no memory; 1 is a valid token, label and mask."""
    return (torch.empty if dtype.is_floating_point else torch.ones)(shape, dtype=dtype)


def _configured(name: str, length: int | None, dtype: torch.dtype | None, trusts: bool) -> Subject:
    if not Path(name).exists() and (not _HUB_NAME.fullmatch(name) or name.endswith(".json")):
        raise ArgumentError(f"there is no file or folder {name}")
    with failing_as("a Hugging Face model needs `pip install lowtide[transformers]`"):
        import transformers as hf
    hf.logging.set_verbosity_error()
    with failing_as(f"cannot find or read the config of {name}"):
        config = configs.read(name, trusts)
        dtype, task = dtype or config.dtype or torch.float32, _task(config)
        longest = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    with failing_as(f"cannot build {name}"), torch.device("meta"), configs.few_modules(name):
        auto = getattr(hf, f"AutoModelFor{task}")
        model = auto.from_config(config, dtype=dtype, trust_remote_code=trusts)
    if task == "ImageClassification":
        side = length or getattr(config, "image_size", 224)
        shape = (getattr(config, "num_channels", 3), side, side)
        return Subject(
            model,
            lambda n: {
                "pixel_values": _blank((n, *shape), dtype),
                "labels": _blank((n,), torch.long),
            },
            length=side,
        )
    length = length or min(_USUAL_LENGTH, longest or _USUAL_LENGTH)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    if length > longest and any(0 <= len(table.weight) - longest <= 2 for table in tables):
        raise ArgumentError(f"{name} has only {longest} positions, and --length is {length}")
    options = {} if task == "MaskedLM" else {"use_cache": False}

    def tokens(count: int, length: int = length) -> dict[str, Any]:
        return dict.fromkeys(("input_ids", "labels"), _blank((count, length), torch.long)) | options

    return Subject(model, tokens, length=length, tokens=tokens, positions=longest)


def _task(config: Any) -> str:
    """The task of the config's architecture, or else the first that its model type supports."""
    import transformers as hf

    classes = {
        task: mapping[type(config)].__name__
        for task in _TASKS
        if type(config) in (mapping := getattr(hf, f"AutoModelFor{task}")._model_mapping)
    }
    own = [task for task, name in classes.items() if name in (config.architectures or ())]
    remote = [task for task in _TASKS if f"AutoModelFor{task}" in getattr(config, "auto_map", ())]
    if tasks := own or remote or list(classes):
        return tasks[0]
    raise ArgumentError(
        f"no batch is known for a model of the type {config.model_type}; name a module:function "
        "that returns the model and its arguments"
    )
