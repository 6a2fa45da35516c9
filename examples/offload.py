"""Fine-tune all of a pretrained language model in less memory than its weights take."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import torch
import transformers

import lowtide
from benchmarks.meter import MIB, resident_growth
from examples.finetune import samples


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--device-memory", default="400MiB")
    parser.add_argument("--disk", default="/var/tmp", help="a folder for the scratch file")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument(
        "--no-eager", action="store_true", help="skip eager's run, which takes more"
    )
    return parser.parse_args()


def with_lowtide(args: argparse.Namespace, folder: str, batches: torch.Tensor) -> list[float]:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    step = lowtide.train_step(
        model.train(),
        device_memory=args.device_memory,
        offload=lowtide.Offload(disk=args.disk),
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
        max_grad_norm=1.0,
        fuse=False,  # Its compiler takes memory that no budget counts.
    )
    step.load(folder, device="cpu")
    losses = [step(input_ids=ids, labels=ids, use_cache=False).item() for ids in batches]
    print(step.plan, end="\n\n")
    return losses


def with_eager(args: argparse.Namespace, folder: str, batches: torch.Tensor) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for ids in batches:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(args: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    rows, folder = samples(args), args.model
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(
            folder, allow_patterns=["*.json", "*.safetensors"]
        )
    batches = rows[torch.randint(len(rows), (args.steps, args.batch))]
    _ = lowtide.train_step, transformers.LlamaForCausalLM  # Imports are not part of the growth.

    def report(name: str, train: Callable[..., list[float]]) -> None:
        losses: list[float] = []
        grown = resident_growth(lambda: losses.extend(train(args, folder, batches)))
        print(f"{name:8} grew by {grown / MIB:4.0f} MiB; losses", *(f"{x:.4f}" for x in losses))

    report("lowtide", with_lowtide)
    if not args.no_eager:
        report("eager", with_eager)


if __name__ == "__main__":
    try:
        main(options())
    except (lowtide.LowtideError, OSError, UnicodeError) as error:
        sys.exit(str(error))
