"""Files that a release wrote still open, and the names that it offered still work."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from pipelined import pipelined
from released import interface
from released.make import answer
from released.models import energy, rows, stack
from torch.testing import assert_close

import lowtide
from conformance.ranks import run_ranks
from lowtide.schedules.orders import SCHEDULES

RELEASE = Path(__file__).parents[1] / "released" / "7a7704d"


def stored(name):
    path = RELEASE / name
    readers = {
        ".ir": lambda: path.read_text(),
        ".json": lambda: json.loads(path.read_text()),
        ".pickle": lambda: pickle.loads(path.read_bytes()),
        ".pt": lambda: torch.load(path),
    }
    return readers[path.suffix]()


def eager():
    model = stack()
    model.load_state_dict(stored("weights.pt"))
    return model


# IR text


def run_on(program, tensors):
    def given(entry):
        return [*map(given, entry)] if type(entry) is tuple else tensors[entry.name]

    return lowtide.run(program, *map(given, program.inputs))


@pytest.mark.parametrize("name", ["forward.ir", "gradient.ir"])
def test_ir_text_prints_back(name):
    assert str(lowtide.parse(stored(name))) == stored(name)


def test_a_forward_gives_eager_s_outputs_buffers_and_draws():
    program, numbers = lowtide.parse(stored("forward.ir")), stored("programs.pt")
    tensors = numbers["before"]
    assert_close(run_on(program, tensors), numbers["outputs"])
    assert_close({name: tensors[name] for name in numbers["after"]}, numbers["after"])
    assert str(program.ops[3].origin) == "models.py:29 (in body.0)"


def test_a_stored_gradient_and_that_of_a_stored_forward_are_eager_s():
    forward = lowtide.parse(stored("forward.ir"))
    derived = lowtide.grad(forward, [forward.outputs[0]], [forward.input("body.0.weight")])
    for program in (lowtide.parse(stored("gradient.ir")), derived):
        numbers = stored("programs.pt")
        assert_close(run_on(program, numbers["before"]), (numbers["gradient"],))


# Commands


def test_a_graph_file_gets_the_same_answer(monkeypatch):
    monkeypatch.chdir(RELEASE)
    then = stored("solve.json")
    now, figures = answer(then["command"]), then["output"]
    assert now["status"] == then["status"] == 0 and figures["order"] == [0, 1, 2, 3, 0, 4]
    assert figures.pop("cost_lower_bound") - 1e-6 <= now["output"]["cost_lower_bound"] <= 7.5
    assert {key: now["output"][key] for key in figures} == figures


@pytest.mark.parametrize("then", stored("plan.json"), ids=lambda then: then["command"])
def test_plan_has_the_same_keys_types_and_exact_figures(then, monkeypatch):
    monkeypatch.chdir(RELEASE)
    now = answer(then["command"])
    assert now["status"] == then["status"]
    for key, figure in then["output"].items():
        assert type(now["output"][key]) is type(figure), key
        if key == "estimates":
            assert set(figure) <= set(now["output"][key])
        elif key not in then["output"]["estimates"]:
            assert now["output"][key] == figure, key


# Pickles


def assert_trains_like(model, reference, forward=None):
    (loss := energy((forward or model)(rows()))).backward()
    (expected := energy(reference(rows()))).backward()
    assert_close(loss, expected)
    assert_close(*({n: p.grad for n, p in each.named_parameters()} for each in (model, reference)))


def test_a_pickled_compiled_model_trains_and_keeps_its_options():
    model = stored("compiled.pickle")
    assert isinstance(model, torch.nn.Sequential)
    assert_trains_like(model, eager())
    assert model.plan.budget_bytes == 3 << 20
    options = model.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[1][1]
    assert (options.fuse, options.exact, options.static) == (False, True, True)
    with pytest.raises(lowtide.KernelError, match="NaN"):
        model(rows() * torch.nan)


def test_a_pickled_compiled_model_keeps_its_outputs_and_its_share():
    model = stored("selecting.pickle")
    assert model.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[1][1].memory == "150%"
    reference = torch.nn.GRU(4, 2)
    reference.load_state_dict(model.state_dict())
    sequence, last = model(rows())
    assert sequence is None
    assert_close(last, reference(rows())[1])


def test_a_pickled_marked_model_trains_and_keeps_its_marks():
    assert_trains_like(stored("marked.pickle"), eager())
    model = stored("marked.pickle")
    assert_trains_like(model, eager(), lowtide.compile(model, fuse=False))
    fresh = eager()
    lowtide.always_recompute(fresh[0])
    lowtide.never_recompute(fresh[1])
    regions = [
        [op.scope.region for op in lowtide.capture(each, rows()).ops] for each in (model, fresh)
    ]
    assert regions[0] == regions[1] and len(set(regions[0])) == 3


# The checkpoint


def train(step, optimizer, count):
    for _ in range(count):
        loss = step(rows())
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def resume():
    step = pipelined(stack(), loss=energy)
    step.prepare(rows())
    optimizer = torch.optim.AdamW(step.parameters())
    extra, draw = step.load(RELEASE / "checkpoint", optimizer), torch.rand(3)
    for kind, item in (("pipelined step", step), ("pipeline plan", step.plan)):
        assert_members(kind, item)
    return extra, draw, list(train(step, optimizer, 3)), step.state_dict()


def test_a_checkpoint_resumes_as_eager_goes_on_and_a_pipeline_has_its_members():
    def step(x):
        (loss := energy(model(x))).backward()
        return loss.detach()

    model = eager()
    expected = list(train(step, torch.optim.AdamW(model.parameters(), 0.05, (0.8, 0.9)), 5))
    ranks = run_ranks(2, resume)
    for rank, (extra, draw, losses, _) in enumerate(ranks):
        assert extra == {"steps": 2, "milestones": {3: 0.5}, "note": None}
        assert_close(draw, torch.rand(3, generator=torch.manual_seed(100 + rank)))
        assert_close(losses, expected[2:], rtol=1e-4, atol=1e-7)
    assert_close(ranks[0][3], model.state_dict(), rtol=1e-4, atol=1e-5)


# Names


def breaks(then, now):
    """The parameters for which a call that suits `then` fails, or means something else, `now`."""
    if then is None:
        return []
    ordered = [each["name"] for each in now if each["kind"].startswith("POSITIONAL")]
    by_name = {each["name"]: each for each in now}
    kinds, faults = {each["kind"] for each in now}, []
    for position, old in enumerate(then):
        if old["kind"].startswith("VAR_"):
            faults += [old["name"]] * (old["kind"] not in kinds)
            continue
        name = old["name"]
        if old["kind"].startswith("POSITIONAL"):
            name = ordered[position] if position < len(ordered) else None
        new = by_name.pop(name, None)
        if (
            new is None
            or new["kind"] not in (old["kind"], "POSITIONAL_OR_KEYWORD")
            or (old["kind"] != "POSITIONAL_ONLY" and name != old["name"])
            or ("default" in old and new.get("default") != old["default"])
        ):
            faults.append(old["name"])
    added = [each for each in by_name.values() if not each["kind"].startswith("VAR_")]
    return faults + [each["name"] for each in added if "default" not in each]


@pytest.mark.parametrize(
    ("function", "faults"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, c=2, d=3, **more: 0, []),
        (lambda a, b=1, *, c=2, d: 0, ["d"]),
        (lambda a, b=5, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, d=3, b=1, *, c=2: 0, ["b"]),
        (lambda a, /, b=1: 0, ["a", "c"]),
    ],
)
def test_only_new_optional_arguments_pass_for_compatible(function, faults):
    then = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert breaks(then, interface.parameters(function)) == faults


def assert_compatible(then, now):
    assert {name: found for name in then if (found := breaks(then[name], now[name]))} == {}


def assert_members(kind, item):
    then = stored("interface.json")["members"][kind]
    assert_compatible(then, interface.of_members(kind, item, then))


def test_names_import_and_take_their_arguments():
    then = stored("interface.json")
    assert_compatible(then["names"], interface.of_names(then["names"]))
    assert set(then["all"]) <= set(lowtide.__all__) and set(then["schedules"]) <= set(SCHEDULES)
    for name, bases in then["errors"].items():
        assert set(bases) <= {base.__name__ for base in getattr(lowtide, name).__mro__}
    assert (
        isinstance(lowtide.hf.Trainer.plan, property) and lowtide.hf.Trainer.lowtide_options == {}
    )


def test_steps_plans_and_programs_have_their_members():
    step, program = lowtide.train_step(stack(), loss=energy), lowtide.capture(stack(), rows())
    assert_members("step", step)
    assert_members("plan", step.prepare(rows()))
    assert_members("compiled", lowtide.compile(stack()))
    assert_members("program", program)
    assert_members("value", program.inputs[0])


def test_commands_take_their_flags():
    commands = interface.of_commands()
    for command, flags in stored("interface.json")["commands"].items():
        for flag, then in flags.items():
            now = commands[command][flag]
            assert set(then.pop("choices")) <= set(now.pop("choices")) and now == then, flag
        added = commands[command].keys() - flags.keys()
        assert not any(commands[command][flag]["required"] for flag in added)


def test_the_cache_folder_is_the_one_that_the_environment_names(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    lowtide.train_step(torch.nn.Linear(4, 37), loss=energy).prepare(rows(41))
    assert any(path.is_file() for path in tmp_path.rglob("*"))
