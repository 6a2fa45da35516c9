"""The command line. Each command imports only what it needs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from lowtide import __version__
from lowtide.errors import ArgumentError, LowtideError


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
    return parser


def _read(name: str) -> str:
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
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
