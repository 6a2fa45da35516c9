"""Fine-tune a pretrained model as a pipeline, in which no rank ever holds all the weights.

torchrun --standalone --nproc-per-node 2 -m examples.pipeline
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download

import lowtide


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", default="600MiB", help="for each rank")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to and resume from")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    say = print if dist.get_rank() == 0 else lambda *_: None
    folder = args.model
    if not Path(folder).is_dir():
        folder = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = torch.tensor(tokenizer("\n".join(topics.values())).input_ids).unfold(0, 64, 64)
    rows = rows.cuda() if torch.cuda.is_available() else rows
    torch.manual_seed(0)  # All ranks are given the same batches.

    def next_batch() -> dict[str, object]:
        ids = rows[torch.randint(len(rows), (8,))]
        return {"input_ids": ids, "labels": ids, "use_cache": False}

    step = lowtide.train_step(model, args.memory, pipeline=lowtide.Pipeline(micro_batches=4))
    say(step.prepare(**next_batch()))
    optimizer = torch.optim.AdamW(step.parameters(), lr=1e-4)
    if args.checkpoint and (args.checkpoint / "lowtide.json").exists():
        done = step.load(args.checkpoint, optimizer)["done"]
    else:
        done = 0
        step.load(folder)

    for number in range(done + 1, done + args.steps + 1):
        loss = step(**next_batch())
        norm = step.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {number:3}  loss {loss:.3f}  gradient norm {norm:.2f}")
    if args.checkpoint:
        step.save(args.checkpoint, optimizer, {"done": done + args.steps})


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")  # lowtide opens connections of its own, by NCCL on GPUs.
    main(options())
    dist.destroy_process_group()
