"""Stores files as one release of lowtide writes them, for `test_released.py`.

From the repository's root, with that release's source checked out elsewhere:

    PYTHONPATH=RELEASE/src:.:tests python -m released.make COMMIT

The files of an earlier release are never made again: they stand for those that users have.
"""

import contextlib
import functools
import io
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import torch
import transformers as hf
from released import interface, runs
from released.models import Regressor, energy, exchanging, rows, stack

import lowtide
from conformance.ranks import run_ranks
from lowtide.backends import backend_for
from lowtide.cli import main
from lowtide.compiler.budget import Budget
from lowtide.compiler.build import StepBuilder
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.spec import Fusion, Strategy
from lowtide.passes.loops import close_loops
from lowtide.runtime.call import Call
from lowtide.schedules.orders import SCHEDULES
from lowtide.split import Split, split_forward

HERE = Path(__file__).parent
PLANS = [
    "llama --batch 2 --length 32 --memory 1GiB",
    "llama --length 32 --memory 64KiB --dtype bfloat16 --optimizer adamw8bit",
    "llama --batch 2 --length 16 --memory 1GiB --stages 2 --optimizer momentum",
    "llama --batch 2 --length 16 --gpu L4 --lora 4 --base 4bit --longest",
    "llama --batch 2 --length 16 --memory 1GiB --dtype bfloat16 --master-weights --offload-disk",
    "llama --batch 4 --length 16 --gpu H100 --ranks 2",
]


def store(name, document):
    Path(name).write_text(json.dumps(document, indent=1) + "\n")


def answer(command):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        status = main([*command.split(), "--json"])
    return {"command": command, "status": status, "output": json.loads(text.getvalue())}


def from_models(name):
    """Compiled under a relative file name, which the origins then have."""
    names = {}
    exec(compile((HERE / "models.py").read_text(), "models.py", "exec"), names)
    return names[name]


def programs():
    """A forward and its gradient, with their inputs and the results that eager gives."""
    model, x, parts = (
        from_models("Varied")(),
        torch.randn(6, 3),
        [torch.randn(2, 3), torch.randn(4, 3)],
    )
    forward = lowtide.capture(model, x, parts)
    weight = forward.input("body.0.weight")
    gradient = lowtide.grad(forward, outputs=[forward.outputs[0]], wrt=[weight])
    Path("forward.ir").write_text(str(forward))
    Path("gradient.ir").write_text(str(gradient))

    def state():
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        return tensors | {"rng": torch.get_rng_state()}

    before = state() | {"arg0": x, "arg1[0]": parts[0], "arg1[1]": parts[1]}
    loss, (top, _, bottom) = model(x, parts)
    loss.backward()
    outputs = (loss.detach(), [top.detach(), None, bottom.detach()])
    numbers = {"before": before, "after": state(), "outputs": outputs}
    torch.save(numbers | {"gradient": model.body[0].weight.grad}, "programs.pt")


def loops():
    """A forward in slices, and a whole step that is sliced and fused."""
    model = from_models("Regressor")()
    forward, _ = split_forward(lowtide.capture(model, rows(32)), Split(4), ())
    Path("loops.ir").write_text(str(close_loops(forward, set(forward.values()))))

    call, seen = Call(Compiler(Budget()), model, model, [rows(32)], {}), {}
    spec = call.spec([call.value_of(call.bindings.result["loss"])], is_seeded=True)
    run = functools.partial(lowtide.run_passes, dump=seen.__setitem__)
    builder = StepBuilder(spec, backend_for(torch.device("cpu")).target(), run)
    builder.build(Strategy(Split(4), fusion=Fusion(True)))
    Path("step.ir").write_text(str(seen["hand_over"]))


def collectives(folder):
    text = str(lowtide.capture(from_models(exchanging.__name__), rows()))
    if torch.distributed.get_rank() == 0:
        (folder / "collectives.ir").write_text(text)


def graph():
    nodes = ((4, 1, []), (4, 2.5, [0]), (4, 1, [1]), (1, 1, [2]), (1, 1, [0, 3]))
    entries = [{"size": s, "cost": c, "inputs": i, "name": "ignored"} for s, c, i in nodes]
    store("graph.json", {"version": 1, "nodes": entries})
    store("solve.json", answer("solve graph.json --memory 9"))


def plans():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    hf.LlamaConfig(num_hidden_layers=2, vocab_size=256, **sizes).save_pretrained("llama")
    store("plan.json", [answer(f"plan {options}") for options in PLANS])


def pickles():
    torch.save(stack().state_dict(), "weights.pt")
    compiled, marked = stack(), stack()
    for model in (compiled, marked):
        model.load_state_dict(torch.load("weights.pt"))
    lowtide.always_recompute(marked[0])
    lowtide.never_recompute(marked[1])
    compiled = lowtide.compile(compiled, "3MiB", fuse=False, exact=True, static=True, find_nan=True)
    energy(compiled(rows())).backward()
    compiled.zero_grad()
    recurrent = lowtide.compile(torch.nn.GRU(4, 2), "150%", outputs=(1,))
    for name, model in (("compiled", compiled), ("marked", marked), ("selecting", recurrent)):
        Path(f"{name}.pickle").write_bytes(pickle.dumps(model))


def checkpoint(folder):
    """Two steps from `weights.pt`. The path is relative, since the checkpoint's index holds it."""
    os.chdir(folder)
    model = stack()
    model.load_state_dict(torch.load("weights.pt"))
    step = lowtide.train_step(model, loss=energy, pipeline=lowtide.Pipeline(micro_batches=2))
    step.prepare(rows())
    optimizer = runs.adamw(step.parameters())
    for _ in range(2):
        step(rows())
        optimizer.step()
        optimizer.zero_grad()
    torch.manual_seed(100 + torch.distributed.get_rank())
    step.save("checkpoint", optimizer, runs.EXTRA)
    objects = {"pipelined step": step, "pipeline plan": step.plan}
    return {kind: interface.of_members(kind, item) for kind, item in objects.items()}


def checkpoint_of_a_step(folder, kind):
    with contextlib.chdir(folder):
        step, optimizer = runs.step_and_optimizer(kind, torch.load("weights.pt"))
        for _ in range(2):
            step(rows().to(runs.KINDS[kind]))
        torch.manual_seed(100 + (torch.distributed.get_rank() if kind == "sharded" else 0))
        step.save(kind, optimizer, runs.EXTRA)


def checkpoint_of_a_trainer(folder):
    os.chdir(folder)
    options = {"save_strategy": "steps", "save_steps": 2}
    runs.trainer("trainer", torch.load("weights.pt"), **options).train()


def names(pipelined):
    step, program = lowtide.train_step(stack(), loss=energy), lowtide.capture(stack(), rows())
    objects = {"step": step, "plan": step.prepare(rows()), "compiled": lowtide.compile(stack())}
    objects |= {"program": program, "value": program.inputs[0]}
    hardware = lowtide.Hardware(1e11, 1e10, 1e9)
    found = lowtide.simulate(Regressor(), {"x": rows()}, ranks=2, hardware=hardware, shards="auto")
    objects |= {"arrangements": found, "arrangement": found.best}
    public = [f"lowtide:{name}" for name in lowtide.__all__]
    errors = [getattr(lowtide, name) for name in lowtide.__all__ if name.endswith("Error")]
    described = {
        "all": lowtide.__all__,
        "names": interface.of_names(public + interface.NAMES),
        "members": {k: interface.of_members(k, item) for k, item in objects.items()} | pipelined,
        "errors": {error.__name__: [base.__name__ for base in error.__mro__] for error in errors},
        "schedules": list(SCHEDULES),
        "commands": interface.of_commands(),
    }
    store("interface.json", described)


def make(folder):
    folder.mkdir()
    torch.manual_seed(0)
    with contextlib.chdir(folder):
        for part in (programs, loops, graph, plans, pickles):
            part()
    pipelined, _ = run_ranks(2, checkpoint, folder)
    run_ranks(2, collectives, folder)
    checkpoint_of_a_step(folder, "plain")
    checkpoint_of_a_step(folder, "masters")
    run_ranks(2, checkpoint_of_a_step, folder, "sharded")
    run_ranks(2, checkpoint_of_a_trainer, folder)
    shutil.rmtree(folder / "trainer" / "checkpoint-4")
    with contextlib.chdir(folder):
        names(pipelined)
    places = [HERE.parent.parent, Path(lowtide.__file__).parent, Path(sys.prefix), Path.home()]
    for file in filter(Path.is_file, folder.rglob("*")):
        if found := [place for place in places if bytes(place) in file.read_bytes()]:
            sys.exit(f"{file} holds the path {found[0]}")


if __name__ == "__main__":
    from released import make as importable  # The ranks find their function by its module's name.

    importable.make(HERE / sys.argv[1])
