"""The command line. Each command imports only what it needs."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from lowtide import __version__
from lowtide.errors import ArgumentError, BudgetError, LowtideError
from lowtide.sizes import format_size, parse_size

_MOST_BYTES = 64 << 20


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.command(args)
    except LowtideError as error:
        print(f"lowtide: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lowtide", description="A compiler for PyTorch training steps."
    )
    parser.add_argument("--version", action="version", version=f"lowtide {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    opt = commands.add_parser("opt", help="run passes on IR text")
    opt.description = "Read a program, verify it, run passes on it and print the result."
    opt.add_argument("file", help="IR text; - for standard input")
    opt.add_argument(
        "-p",
        "--passes",
        default="constants,cse,dce",
        help="a comma-separated choice of constants, cse, dce, decompose and place "
        "(default: %(default)s)",
    )
    opt.add_argument("--dump", action="store_true", help="show each pass's result on stderr")
    opt.set_defaults(command=_opt)

    solve = commands.add_parser("solve", help="plan a graph file within a budget")
    solve.description = "Order and repeat a graph's nodes so that it fits, at the least cost."
    solve.add_argument("graph", help='JSON: {"nodes": [{"size", "cost", "inputs"}, ...]}')
    solve.add_argument("--memory", required=True, metavar="BYTES", help="such as 4096 or 1.5GiB")
    solve.add_argument("--json", action="store_true", help="print the order and figures as JSON")
    solve.set_defaults(command=_solve)
    return parser


def _read(name: str) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ArgumentError(f"{name} is larger than the limit of {format_size(_MOST_BYTES)}")
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{name} is not UTF-8 text") from None


def _opt(args: argparse.Namespace) -> None:
    text = _read(args.file)
    from lowtide.ir.parser import parse
    from lowtide.passes import run_passes

    def dump(name: str, program: object) -> None:
        print(f"# after {name}\n{program}", file=sys.stderr)

    names = [name.strip() for name in args.passes.split(",") if name.strip()]
    print(run_passes(parse(text), names, verify=True, dump=dump if args.dump else None), end="")


def _solve(args: argparse.Namespace) -> None:
    budget = parse_size(args.memory)
    if not budget:
        raise ArgumentError(f"--memory {args.memory} is no positive number of bytes")
    from lowtide.planner import Schedule
    from lowtide.planner.bound import least_extra_cost
    from lowtide.planner.files import parse_graph
    from lowtide.planner.search import THOROUGH, frontier

    graph = parse_graph(_read(args.graph))
    plain = Schedule.plain(graph)
    front = [plain] if plain.peak <= budget else frontier(graph, THOROUGH)
    if (lowest := front[0].peak) > budget:
        raise BudgetError(f"nothing found fits in {budget}; the lowest peak is {lowest}", lowest)
    best = [each for each in front if each.peak <= budget][-1]
    bound = min(plain.cost + least_extra_cost(graph, budget), best.cost)
    if args.json:
        figures = {"peak": best.peak, "cost": best.cost, "cost_lower_bound": bound}
        before = {"original_peak": plain.peak, "original_cost": plain.cost}
        print(json.dumps({"version": 1, **figures, **before, "order": best.order.tolist()}))
        return
    extra, least = ((cost / plain.cost - 1 if plain.cost else 0) for cost in (best.cost, bound))
    print(f"peak {best.peak} of {budget} ({plain.peak} in the file's order)")
    print(f"cost {best.cost:g}: {extra:.2%} extra, and no order has less than {least:.2%}")
    print("order", *best.order.tolist())
