"""Stores files as one release of lowtide writes them, for `test_released.py`.

From the repository's root, with that release's source checked out elsewhere:

    PYTHONPATH=RELEASE/src:.:tests python -m released.make COMMIT

The files of an earlier release are never made again: they stand for those that users have.
"""

import contextlib
import io
import json
import os
import pickle
import sys
from pathlib import Path

import torch
import transformers as hf
from released import interface
from released.models import energy, rows, stack

import lowtide
from conformance.ranks import run_ranks
from lowtide.cli import main
from lowtide.schedules.orders import SCHEDULES

HERE = Path(__file__).parent
PLANS = [
    "llama --batch 2 --length 32 --memory 1GiB",
    "llama --length 32 --memory 64KiB --dtype bfloat16 --optimizer adamw8bit",
    "llama --batch 2 --length 16 --memory 1GiB --stages 2 --optimizer momentum",
]


def store(name, document):
    Path(name).write_text(json.dumps(document, indent=1) + "\n")


def answer(command):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        status = main([*command.split(), "--json"])
    return {"command": command, "status": status, "output": json.loads(text.getvalue())}


def programs():
    """A forward and its gradient, with their inputs and the results that eager gives."""
    names = {}  # Compiled under a relative name, which the origins then have.
    exec(compile((HERE / "models.py").read_text(), "models.py", "exec"), names)
    model, x, parts = names["Varied"](), torch.randn(6, 3), [torch.randn(2, 3), torch.randn(4, 3)]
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
    optimizer = torch.optim.AdamW(step.parameters(), 0.05, betas=(0.8, 0.9))
    for _ in range(2):
        step(rows())
        optimizer.step()
        optimizer.zero_grad()
    torch.manual_seed(100 + torch.distributed.get_rank())
    step.save("checkpoint", optimizer, {"steps": 2, "milestones": {3: 0.5}, "note": None})
    objects = {"pipelined step": step, "pipeline plan": step.plan}
    return {kind: interface.of_members(kind, item) for kind, item in objects.items()}


def names(pipelined):
    step, program = lowtide.train_step(stack(), loss=energy), lowtide.capture(stack(), rows())
    objects = {"step": step, "plan": step.prepare(rows()), "compiled": lowtide.compile(stack())}
    objects |= {"program": program, "value": program.inputs[0]}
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
        for part in (programs, graph, plans, pickles):
            part()
    pipelined, _ = run_ranks(2, checkpoint, folder)
    with contextlib.chdir(folder):
        names(pipelined)
    places = [HERE.parent.parent, Path(lowtide.__file__).parent, Path(sys.prefix), Path.home()]
    for file in filter(Path.is_file, folder.rglob("*")):
        if found := [place for place in places if bytes(place) in file.read_bytes()]:
            sys.exit(f"{file} holds the path {found[0]}")


if __name__ == "__main__":
    from released import make as importable  # The ranks find their function by its module's name.

    importable.make(HERE / sys.argv[1])
