"""Training with `offload=`, measured as the operating system, or a GPU's allocator, sees it.

disk     a Llama of 185M parameters from a disk, beside eager and Accelerate's `disk_offload`
large    adapters on a Llama of 7B parameters with random weights; it writes 13 GiB
device   a Llama on a GPU, or on the mock, in a tenth of eager's device memory
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

if "device" in sys.argv:
    importlib.import_module("conformance.cuda")

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import lowtide
from benchmarks.meter import MIB, device_peaks, resident_growth, resident_peak, seconds

Step = Callable[[Tensor], Tensor]
STEPS = 5
SMALL = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 24}
SMALL |= {"num_attention_heads": 12, "vocab_size": 10_000}
TINY = SMALL | {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 16}


def llama(sizes: dict, has_adapters: bool, dtype: torch.dtype = torch.float32) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if has_adapters:
        import peft

        adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.inject_adapter_in_model(adapters, model)
    return model.train()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)


def by_hand(model: nn.Module) -> Step:
    optimizer = adamw(model)

    def step(ids: Tensor) -> Tensor:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step(), optimizer.zero_grad()
        return loss.detach()

    return step


def planned(model: nn.Module, budget: int, offload: lowtide.Offload) -> Any:
    options = {"optimizer": adamw(model), "max_grad_norm": 1.0, "fuse": False}
    return lowtide.train_step(model, device_memory=budget, offload=offload, **options)


def eager(build: Callable[[], nn.Module], folder: Path) -> Step:
    return by_hand(build())


def from_disk(budget: int, build: Callable[[], nn.Module], folder: Path) -> Step:
    with torch.device("meta"):
        model = build()
    step = planned(model, budget * MIB, lowtide.Offload(disk=folder))
    step.load(folder)
    return lambda ids: step(input_ids=ids, labels=ids)


def accelerated(build: Callable[[], nn.Module], folder: Path) -> Step:
    """Frozen weights are offloaded, adapters stay in memory, and every block is checkpointed."""
    import accelerate

    with accelerate.init_empty_weights():
        model = build()
    weights = load_file(folder / "model.safetensors")
    accelerate.utils.offload_state_dict(folder / "accelerate", weights)
    adapters = {name: tensor.clone() for name, tensor in weights.items() if "lora_" in name}
    del weights
    model.load_state_dict(adapters, strict=False, assign=True)
    for name, module in model.named_modules():
        if any(weight.is_meta for weight in module.parameters(recurse=False)):
            loader = accelerate.utils.OffloadedWeightsLoader(save_folder=folder / "accelerate")
            own = accelerate.utils.PrefixedDataset(loader, f"{name}.")
            hook = accelerate.hooks.AlignDevicesHook("cpu", offload=True, weights_map=own)
            accelerate.hooks.add_hook_to_module(module, hook)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return by_hand(model)


def serve(line: Connection, make: Callable, build: Callable, folder: Path, shape: tuple) -> None:
    def train() -> None:
        step, losses = make(build, folder), []
        ids = torch.randint(10_000, shape, generator=torch.Generator().manual_seed(1))
        while line.recv():
            line.send((seconds(lambda: losses.append(float(step(ids)))), losses[-1]))

    with torch.device("meta"):
        build(), lowtide.train_step  # Imports are not part of the growth.
    line.send((resident_growth(train), resident_peak()))


def in_turn(runners: dict[str, Callable], build: Callable, folder: Path, shape: tuple) -> None:
    """Each runner has a process of its own, and they take their steps in turn."""
    context, lines = multiprocessing.get_context("spawn"), {}
    for name, make in runners.items():
        lines[name], theirs = context.Pipe()
        context.Process(
            target=serve, args=(theirs, make, build, folder, shape), daemon=True
        ).start()
        theirs.close()
    rounds = [
        {k: (line.send(True), line.recv())[1] for k, line in lines.items()} for _ in range(STEPS)
    ]
    for name, line in lines.items():
        grown, whole = (line.send(False), line.recv())[1]
        took = statistics.median(each[name][0] for each in rounds[2:])
        ratio = statistics.median(
            each[name][0] / each.get("eager", each[name])[0] for each in rounds[2:]
        )
        print(
            f"  {name:22} grew {grown / MIB:5.0f} MiB, to {whole / MIB:5.0f}; {took:5.1f} s a step "
            f"({ratio:.2f}x); losses",
            *(f"{each[name][1]:.4f}" for each in rounds),
            flush=True,
        )


def disk(folder: Path) -> None:
    for has_adapters, budget in ((False, 256), (True, 128)):
        build = partial(llama, SMALL, has_adapters)
        save_file(build().state_dict(), folder / "model.safetensors")
        runners = {"eager": eager, f"lowtide at {budget} MiB": partial(from_disk, budget)}
        print("adapters" if has_adapters else "all weights")
        in_turn(
            runners | {"Accelerate": accelerated} if has_adapters else runners,
            build,
            folder,
            (4, 256),
        )


class Widening(nn.Linear):
    """Computes in float32. Without bf16 instructions, PyTorch's products are 100 times slower."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.float(), self.weight.float())


def large_llama() -> nn.Module:
    model = llama({}, True, torch.bfloat16)
    for name, module in model.named_modules():
        if "lora_" in name:
            module.float()
        elif type(module) is nn.Linear:
            module.__class__ = Widening
    return model


def large(folder: Path) -> None:
    with torch.device("meta"):
        blanks = large_llama().state_dict()
    noise = 0.02 * torch.randn(2 * max(map(Tensor.numel, blanks.values())), dtype=torch.bfloat16)
    files = {name: f"part-{at // 16}.safetensors" for at, name in enumerate(blanks)}

    def weight(blank: Tensor) -> Tensor:
        start = int(torch.randint(len(noise) // 2, ()))
        return (blank.dim() == 1) + noise[start : start + blank.numel()].view(blank.shape)

    for file in set(files.values()):
        save_file({k: weight(t) for k, t in blanks.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    print(f"adapters on {sum(map(Tensor.numel, blanks.values())):,} parameters")
    in_turn({"lowtide at 1 GiB": partial(from_disk, 1024)}, large_llama, folder, (1, 64))


def device(folder: Path) -> None:
    sizes = TINY if "conformance.mockcuda" in sys.modules else SMALL
    ids, seen = torch.randint(10_000, (4, 256), device="cuda"), {}

    def train(name: str, make: Callable[[nn.Module], Step]) -> int:
        model = llama(sizes, False)

        def run() -> None:
            step = make(model)
            seen[name] = statistics.median(seconds(lambda: float(step(ids))) for _ in range(STEPS))

        with torch.cuda.stream(torch.cuda.Stream()):  # cuBLAS takes a workspace anew for it.
            peak, _ = device_peaks(run)
        seen[name, "weights"] = torch.cat([p.detach().cpu().flatten() for p in model.parameters()])
        print(
            f"  {name:8} {peak / MIB:5.0f} MiB on the device; {seen[name]:.2f} s a step", flush=True
        )
        return peak

    def offloaded(offload: lowtide.Offload, model: nn.Module) -> Step:
        step = planned(model, budget, offload)
        return lambda ids: step(input_ids=ids, labels=ids)

    start = torch.cat([p.detach().flatten() for p in llama(sizes, False).parameters()])
    budget = train("eager", lambda model: by_hand(model.cuda())) // 10
    for name, offload in {
        "host": lowtide.Offload("8GiB"),
        "disk": lowtide.Offload(disk=folder),
    }.items():
        peak = train(name, partial(offloaded, offload))
        ours, theirs = seen[name, "weights"], seen["eager", "weights"]
        gap = float((ours - theirs).norm() / (theirs - start).norm())
        print(f"  {'':8} its weights differ from eager's by {gap:.1e} of their change")
        if peak > budget or not gap < 1e-2:
            sys.exit("it is over its budget, or differs from eager")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=("disk", "large", "device"))
    parser.add_argument("--folder", default="/var/tmp", help="on a disk (default: %(default)s)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        globals()[args.part](Path(folder))


if __name__ == "__main__":
    main()
