"""Every entry point works with a budget for the device, with offloading, shards and stages."""

import copy

import pytest
import torch
import torch.distributed as dist
from modes import MIB, WIDTH, adam, assert_trains_like_eager, batch, meshes, offload
from oracle import energy, features, mlp
from pipelined import Language
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import lowtide
from conformance import device
from conformance.ranks import on_ranks
from lowtide.offload import store_of


def is_offloaded(parameters):
    local = (p.to_local() if hasattr(p, "to_local") else p for p in parameters)
    return any(map(store_of, local))


@pytest.mark.parametrize("parts", [1, 2])
def test_compile_with_offload(parts, tmp_path):
    options = {"offload": offload(tmp_path), "device_memory": "min"}
    step = assert_trains_like_eager("compile", parts=parts, **options)
    assert is_offloaded(step.parameters())


def test_compile_with_a_budget_for_the_device():
    with pytest.raises(lowtide.BudgetError, match="device_memory=") as refused:
        assert_trains_like_eager("compile", device_memory="1MiB")
    least = refused.value.minimum_bytes
    assert assert_trains_like_eager("compile", device_memory=least).plan.device_peak_bytes <= least


@pytest.mark.parametrize("offloads", [False, True])
@on_ranks(2)
def test_compile_with_shards(offloads, tmp_path):
    options = {"offload": offload(tmp_path), "device_memory": "min"} if offloads else {}
    assert_trains_like_eager("compile", is_sharded=True, parts=2, **options)


@on_ranks(2)
def test_compile_with_shards_in_loops_that_users_write():
    """Sharded after it was compiled, with two forwards and an output that was not expected."""
    torch.manual_seed(0)
    mesh, reference, inner = (
        meshes(1, True)[1],
        mlp(2, WIDTH).to(device()),
        mlp(2, WIDTH).to(device()),
    )
    inner.load_state_dict(reference.state_dict())
    model = fully_shard(lowtide.compile(inner, "min"), mesh=mesh)
    xs = [features(8, WIDTH).to(device()).requires_grad_() for _ in range(2)]
    twins = [x.detach().requires_grad_() for x in xs]
    for module, (first, second) in ((model, xs), (reference, twins)):
        (energy(module(first)) * energy(module(second * 2))).backward()
    assert_close([x.grad for x in xs], [x.grad for x in twins])
    expected = [p.grad.chunk(2)[dist.get_rank()] for p in reference.parameters()]
    assert_close([p.grad.to_local() for p in model.parameters()], expected)

    with pytest.raises(lowtide.LowtideError, match=r"autograd\.grad"):
        torch.autograd.grad(energy(model(xs[0])), xs[0])
    loss = energy(model(xs[0]))
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(lowtide.LowtideError, match="modified in place"):
        loss.backward()


def test_compile_notices_an_update_of_an_offloaded_weight(tmp_path):
    model, x = mlp(2, WIDTH).to(device()), features(8, WIDTH).to(device())
    lean = lowtide.compile(model, device_memory="min", offload=offload(tmp_path))
    loss = energy(lean(x))
    model[1][1].weight.data.add_(1)
    with pytest.raises(lowtide.LowtideError, match="modified in place"):
        loss.backward()
    with pytest.raises(lowtide.LowtideError, match=r"autograd\.grad"):
        torch.autograd.grad(energy(lean(x)), model[1][1].weight)


@on_ranks(2)
def test_stages_with_a_budget_for_the_device():
    with pytest.raises(lowtide.BudgetError, match="device_memory=") as refused:
        assert_trains_like_eager(stages=2, device_memory="256KiB")
    least = refused.value.minimum_bytes
    step = assert_trains_like_eager(stages=2, device_memory=least)
    assert step.plan.peak_bytes < step.plan.device_peak_bytes <= least


@pytest.mark.parametrize("entry", ["step", "outside"])
@on_ranks(2)
def test_stages_with_offload(entry, tmp_path):
    options = {"offload": offload(tmp_path), "device_memory": "min"}
    step = assert_trains_like_eager(entry, stages=2, clip=0.05, parts=2, **options)
    assert is_offloaded(step.parameters())


@pytest.mark.parametrize(
    ("entry", "offloads"), [("step", True), pytest.param("outside", False, marks=pytest.mark.slow)]
)
@on_ranks(4)
def test_two_stages_of_two_shards(entry, offloads, tmp_path):
    options = {"offload": offload(tmp_path), "device_memory": "min"} if offloads else {}
    step = assert_trains_like_eager(entry, 2, is_sharded=True, clip=0.05, parts=2, **options)
    assert is_offloaded(step.parameters()) == offloads
    step.save(tmp_path / "run")
    with torch.device("meta"):
        model = Language(4, WIDTH)
    mesh, shards = meshes(2, True)
    pipeline = lowtide.Pipeline(micro_batches=2, group=mesh)
    fully_shard(model, mesh=shards)
    optimizer = adam(model.parameters()) if entry == "step" else None
    resumed = lowtide.train_step(model, pipeline=pipeline, optimizer=optimizer, **options)
    own = batch(9, mesh["dp"].get_local_rank())
    resumed.prepare(*own), resumed.load(tmp_path / "run")
    assert_close(resumed.state_dict(), step.state_dict())
    assert_close(resumed(*own), step(*own))


@on_ranks(2)
def test_auto_leaves_room_for_the_state_of_a_rank_s_shards_and_masters():
    backend = lowtide.backends.backend_for(torch.empty(0, device=device()).device)
    type(backend).free_bytes = lambda self: 300 * MIB

    def room(dtype, shards, **options):
        model = nn.Linear(2048, 2048, bias=False).to(device(), dtype)
        model = fully_shard(model, mesh=shards) if shards else model
        step = lowtide.train_step(model, loss=energy, optimizer=adam(model.parameters()), **options)
        plan = step.prepare(features(2, 2048).to(device(), dtype))
        return plan._budgets.resident.future_state // MIB, plan.budget_bytes

    room(torch.float32, None)  # The first budget has the libraries' workspaces too.
    whole, (state, budget) = room(torch.float32, None), room(torch.float32, meshes(1, True)[1])
    assert 16 <= whole[0] - state <= 18 and 16 <= (budget - whole[1]) // MIB <= 18
    assert 48 <= room(torch.bfloat16, None, master_weights=True)[0] <= 51


def test_weights_without_a_gradient_are_charged_no_state():
    used, unused = (mlp(2, WIDTH).to(device()) for _ in range(2))
    optimizer, x = adam([*used.parameters(), *unused.parameters()]), features(8, WIDTH).to(device())
    step = lowtide.train_step(lambda f: energy(f(x)), optimizer=optimizer, device_memory="1GiB")
    first = step.prepare(used)._budgets.resident.future_state
    assert step.prepare(unused)._budgets.resident.future_state == 2 * first > 0


def wide_features(rows=8):
    return torch.linspace(-1, 1, rows * 256).view(rows, 256).to(device())


def with_a_penalty_before_the_forward(model):
    for rows in (4, 600):
        penalty = sum(p.square().sum() for p in model.parameters())
        (energy(model(wide_features(rows))) + penalty).backward()


def with_a_list_of_gradients(model):
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    gradients = [p.grad for p in model.parameters()]
    for rows in (4, 600, 4):
        torch._foreach_zero_(gradients)
        energy(model(wide_features(rows))).backward()


def with_a_flat_gradient(model):
    weights = [*model[0].parameters()]
    flat = torch.zeros(sum(p.numel() for p in weights), device=device())
    for p, part in zip(weights, flat.split([p.numel() for p in weights])):
        p.grad = part.view_as(p)
    for _ in range(2):
        flat.zero_(), energy(model(wide_features())).backward()


def frozen_before_the_backward(model):
    loss = energy(model(wide_features()))
    model[0].requires_grad_(False), loss.backward()


def with_a_larger_second_forward(model):
    (energy(model(wide_features(4))) + energy(model(wide_features(600)))).backward()


@pytest.mark.parametrize("budget", ["min", "10MiB"])
@pytest.mark.parametrize(
    "loop",
    [
        with_a_penalty_before_the_forward,
        with_a_list_of_gradients,
        with_a_flat_gradient,
        frozen_before_the_backward,
        with_a_larger_second_forward,
    ],
)
def test_weights_may_move_at_any_point_of_a_loop(loop, budget, tmp_path):
    model = mlp(3, 256).to(device())
    loop(reference := copy.deepcopy(model))
    budget = "56MiB" if device() != "cpu" and budget != "min" else budget
    loop(lowtide.compile(model, device_memory=budget, offload=offload(tmp_path), fuse=False))
    gradients = [
        [p.grad if p.grad is None else p.grad.clone() for p in m.parameters()]
        for m in (model, reference)
    ]
    assert_close(*gradients)


@on_ranks(2)
def test_a_shard_that_is_frozen_before_the_backward_gets_no_gradient():
    model = fully_shard(mlp(2, 256).to(device()), mesh=meshes(1, True)[1])
    frozen_before_the_backward(lowtide.compile(model))
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


def test_a_late_hook_and_a_fused_update_of_a_few_rows_are_noticed(tmp_path):
    model = nn.Sequential(nn.Embedding(100, 256), mlp(2, 256)).to(device())
    lean = lowtide.compile(model, device_memory="min", offload=offload(tmp_path))
    ids = torch.arange(50, 60, device=device())
    energy(lean(ids)).backward()
    loss, weight = energy(lean(ids)), model[1][1][1].weight
    weight.grad[:10] = 0
    torch.optim.SGD([weight], 0.1, fused=device() == "cpu").step()
    with pytest.raises(lowtide.LowtideError, match="modified in place"):
        loss.backward()
    loss = energy(lean(ids))
    weight.register_hook(lambda grad: 2 * grad)
    with pytest.raises(lowtide.LowtideError, match="Register it before the forward"):
        loss.backward()


def test_a_forward_that_waits_counts_against_the_device():
    lean = lowtide.compile(mlp(3, 256).to(device()), device_memory="1GiB", fuse=False)
    first, alone = lean(x := wide_features(512)), lean.plan.device_peak_bytes
    second = lean(x)
    assert lean.plan.device_peak_bytes > alone + 12 * x.nbytes
    energy(first + second).backward(), lean.zero_grad(), lean(x)
    assert lean.plan.device_peak_bytes == alone


@on_ranks(2)
def test_stages_whose_transfers_outlast_their_kernels_evaluate(tmp_path):
    model, x = mlp(4, 256).to(device()), wide_features(4)
    options = {"loss": energy, "pipeline": lowtide.Pipeline(micro_batches=2)}
    lowtide.train_step(model, device_memory="1GiB", **options).prepare(x)
    expected = energy(model(x)).detach()
    step = lowtide.train_step(model, device_memory="min", offload=offload(tmp_path), **options)
    assert_close(step.evaluate(x), expected)
