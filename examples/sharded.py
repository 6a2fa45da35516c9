"""Fine-tune a pretrained model under FSDP2's `fully_shard`, within a budget for each rank.

torchrun --standalone --nproc-per-node 2 -m examples.sharded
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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowtide


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device-memory", default="1400MiB", help="for each rank")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to and resume from")
    return parser.parse_args()


def main(args: argparse.Namespace, device: str) -> None:
    say = print if dist.get_rank() == 0 else lambda *_: None
    folder = args.model
    if not Path(folder).is_dir():
        folder = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    step = lowtide.train_step(
        model, device_memory=args.device_memory, optimizer=optimizer, max_grad_norm=1.0
    )
    if args.checkpoint and (args.checkpoint / "lowtide.json").exists():
        done = step.load(args.checkpoint, optimizer)["done"]  # From any number of ranks.
    else:
        done = 0
        step.load(folder)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = torch.tensor(tokenizer("\n".join(topics.values())).input_ids).unfold(0, 64, 64)
    for number in range(done + 1, done + args.steps + 1):
        torch.manual_seed(number * dist.get_world_size() + dist.get_rank())
        ids = rows[torch.randint(len(rows), (4,))]  # Each rank has a batch of its own.
        loss = step(input_ids=ids, labels=ids)
        say(f"step {number:3}  loss {loss:.3f}  gradient norm {step.grad_norm:.2f}")
    say(step.plan)
    if args.checkpoint:
        step.save(args.checkpoint, optimizer, {"done": done + args.steps})


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    if has_gpus := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    main(options(), "cuda" if has_gpus else "cpu")
    dist.destroy_process_group()
