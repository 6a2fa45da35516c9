"""The compiler's result: the chosen candidate as generated code, with its plan."""

from dataclasses import dataclass

from lowtide.backends import backend_for
from lowtide.compiler import describe
from lowtide.compiler.budget import Limits
from lowtide.compiler.ledger import Candidate
from lowtide.compiler.plan import Details, Plan
from lowtide.compiler.search import Fit
from lowtide.compiler.spec import StepSpec
from lowtide.ir import values_in
from lowtide.ir.requests import Deliver, Publish
from lowtide.lower import Code, generate
from lowtide.planner import Schedule
from lowtide.split import WHOLE

_RECORDING_SECONDS_PER_OP = 8e-5


@dataclass(frozen=True)
class Executable:
    """A compiled step. It holds no tensor: inputs, outputs and receivers are known by position."""

    code: Code
    plan: Plan
    deliveries: tuple[int, ...]
    """The receivers that get a gradient, in the order in which they do."""
    added: tuple[int, ...]
    """The last of those. The code takes their `.grad` as its last inputs, and adds into them."""
    late_inputs: frozenset[int]
    """The inputs that are read after the forward's results are handed over."""
    late_outputs: frozenset[int]


def lower(spec: StepSpec, fit: Fit[Candidate], limits: Limits, find_nan: bool) -> Executable:
    """Generate the code for the candidate that the search chose."""
    (chosen,) = fit.chosen
    storage, order = chosen.variant.storage, chosen.schedule.order
    # Fresh pages take time, which a fused step is not asked to spend.
    is_fused = chosen.variant.strategy.fusion.is_on
    returns_pages = backend_for(storage.device).keeps_freed_pages and not is_fused
    resident = limits.budget.bytes or limits.peak(chosen.schedule.peak)
    code = generate(storage, chosen.graph, order, find_nan, resident if returns_pages else None)

    ops = [storage.nodes[node] for node in order.tolist()]
    requests = [op.request for op in ops]
    published = requests.index(Publish())
    late = {storage.roots[value] for op in ops[published + 1 :] for value in op.data_operands}
    added = tuple(chosen.variant.added)
    handed = ops[published].args["operands"][: len(spec.outputs)]
    return Executable(
        code,
        _plan(spec, fit, limits, code),
        (*(request.receiver for request in requests if isinstance(request, Deliver)), *added),
        added,
        frozenset(i for i, value in enumerate(values_in(storage.program.inputs)) if value in late),
        frozenset(i for i, value in enumerate(handed) if storage.roots[value] in late),
    )


def recording_seconds(spec: StepSpec) -> float:
    return _RECORDING_SECONDS_PER_OP * (len(spec.forward.ops) + 1)


def _plan(spec: StepSpec, fit: Fit[Candidate], limits: Limits, code: Code) -> Plan:
    (chosen,) = fit.chosen
    variant, graph, schedule = chosen.variant, chosen.graph, chosen.schedule
    decision, plain, peak = fit.decision, Schedule.plain(graph), limits.peak(schedule.peak)
    is_split = variant.strategy.split != WHOLE
    plain_peak = fit.plain_peak if is_split else plain.peak
    details = Details(
        split=describe.split(variant.pieces),
        recomputed=describe.recomputed(variant.storage, graph, schedule),
        alive=describe.at_the_peak(variant.storage, graph, schedule, limits.held)[1],
        code=code,
        graph=graph,
        schedule=schedule,
        held=limits.held,
        unsplit=decision.unsplit[0] if is_split else None,
        split_slowdown=decision.slowdowns[0] if is_split else 1.0,
    )
    return Plan(
        peak_bytes=peak,
        seconds=schedule.cost + recording_seconds(spec),
        budget_bytes=limits.budget.bytes,
        plain_peak_bytes=max(plain_peak + limits.held, peak),
        recompute_seconds=schedule.cost - plain.cost,
        _details=details,
    )
