"""Prints a program as IR text. `docs/ir.md` describes the format."""

from __future__ import annotations

import json
from dataclasses import astuple
from typing import Any

import torch

from lowtide.ir.requests import Request
from lowtide.ir.ssa import Block, Op, Value
from lowtide.ir.types import TensorType

HEADER = "lowtide-ir"
VERSION = 1


def to_text(program: Block) -> str:
    return f"{HEADER} {VERSION}\n{Printer(program).program()}\n"


class Printer:
    """Formats a program, or single ops of it, with its values numbered in order."""

    def __init__(self, program: Block, indent: str = "") -> None:
        self._program = program
        self._indent = indent + "  "
        self._numbers = {value: i for i, value in enumerate(program.values())}

    def program(self) -> str:
        program, outer = self._program, self._indent[:-2]
        inputs = "".join(f"{self._indent}{self._definition(v)},\n" for v in program.inputs)
        lines = [self.op(op) for op in program.ops]
        lines += [f"write {self._term(a)} = {self._term(b)}" for a, b in program.writes.items()]
        lines.append(f"return {', '.join(map(self._term, program.outputs))}".rstrip())
        body = "".join(f"{self._indent}{line}\n" for line in lines)
        return f"program(\n{inputs}{outer}) {{\n{body}{outer}}}"

    def op(self, op: Op) -> str:
        ordered, named = op.operator.split(op.args)
        args = [*map(self._term, ordered), *(f"{k}={self._term(v)}" for k, v in named.items())]
        text = f"{op.operator.name}({', '.join(args)})"
        if op.results:
            text = f"{', '.join(map(self._definition, op.results))} = {text}"
        if op.origin.file or op.origin.module:
            file, line, module = op.origin.without_folders()
            text += f" at {json.dumps(file)}:{line}"
            if module:
                text += f" in {json.dumps(module)}"
        return text

    def _definition(self, item: Any) -> str:
        if type(item) is tuple:
            return f"[{', '.join(map(self._definition, item))}]"
        if type(item) is not Value:
            return self._term(item)
        name = f" {json.dumps(item.name)}" if item.name else ""
        return f"{self._term(item)}{name}: {item.type}{' stop' if item.stop_gradient else ''}"

    def _term(self, item: Any) -> str:
        match item:
            case Value():
                return f"%{self._numbers.get(item, '?')}"
            case TensorType():
                return f"type({item})"
            case tuple():
                return f"[{', '.join(map(self._term, item))}]"
            case Block():
                return Printer(item, self._indent).program()
            case Request():
                return f"{type(item).__name__}({', '.join(map(self._term, astuple(item)))})"
            case str():
                return json.dumps(item)
            case complex():
                return f"complex({item.real!r}, {item.imag!r})"
            case torch.device():
                return f'device("{item}")'
        return repr(item)
