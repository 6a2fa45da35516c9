"""Fine-tune a pretrained language model on a text file, in less memory than eager PyTorch takes."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from tqdm import trange

import lowtide
from benchmarks.meter import MIB, peak_bytes, seconds


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--memory", default="500MiB")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    return parser.parse_args()


def samples(args: argparse.Namespace) -> torch.Tensor:
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    if len(tokens) < args.length:
        sys.exit(f"the text has {len(tokens)} tokens, and a sample needs {args.length}")
    return tokens.unfold(0, args.length, args.length)


def main(args: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    rows = samples(args)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    step = lowtide.train_step(model, memory=args.memory)

    def next_batch() -> dict[str, object]:
        ids = rows[torch.randint(len(rows), (args.batch,))]
        return {"input_ids": ids, "labels": ids, "use_cache": False}

    print(step.prepare(**next_batch()), end="\n\n")
    losses, times = [], []
    for number in (bar := trange(1, args.steps + 1, desc="fine-tuning", unit="step")):
        batch, start = next_batch(), time.perf_counter()
        losses.append(step(**batch).item())
        times.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()
        if number == 1 or number % 5 == 0:
            recent = statistics.mean(losses[-5:])
            bar.write(f"step {number:3}  loss {recent:.3f} (mean of the last five)")

    def eager() -> None:
        model(**batch).loss.backward()
        model.zero_grad()

    def lean() -> None:
        step(**batch)
        model.zero_grad()

    plan = step.plan
    table = [
        ("lowtide, predicted", plan.peak_bytes, plan.seconds),
        ("lowtide, measured", peak_bytes(lean), statistics.median(times)),
        ("eager, measured", peak_bytes(eager), statistics.median(seconds(eager) for _ in range(3))),
    ]
    print(f"\n{'budget':20}{(plan.budget_bytes or plan.peak_bytes) / MIB:6.0f} MiB")
    for name, peak, took in table:
        print(f"{name:20}{peak / MIB:6.0f} MiB {took:6.2f} s a step")


if __name__ == "__main__":
    try:
        main(options())
    except (lowtide.LowtideError, OSError, UnicodeError) as error:
        sys.exit(str(error))
