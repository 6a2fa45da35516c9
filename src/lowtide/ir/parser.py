"""Text to programs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from lowtide.errors import IRError
from lowtide.ir.printer import HEADER, VERSION
from lowtide.ir.program import NOWHERE, Op, Origin, Program, Value
from lowtide.ir.registry import operator
from lowtide.ir.types import TensorType
from lowtide.ir.verifier import verify

_TOKEN = re.compile(r'#.*|"(?:[^"\\\n]|\\.)*"|%\w+|[\w.+-]+|\S')
_WORDS = {"None": None, "True": True, "False": False}
_END = "the end of the text"


def parse(text: str) -> Program:
    """The verified program that `text` spells."""
    parser = _Parser(text.removeprefix("\ufeff"))
    try:
        program = parser.document()
    except RecursionError:
        parser.fail("brackets are nested too deeply")
    verify(program)
    return program


class _Parser:
    def __init__(self, text: str) -> None:
        lines = text.split("\n")
        self._tokens = [
            (token, number)
            for number, line in enumerate(lines, 1)
            for token in _TOKEN.findall(line)
            if not token.startswith("#")
        ]
        self._tokens += [(_END, len(lines))] * 2
        self._at = 0
        self._scope: dict[str, Value] = {}

    def document(self) -> Program:
        self._expect(HEADER)
        if (version := self._integer()) != VERSION:
            self.fail(f"this is IR version {version}, and this lowtide reads version {VERSION}")
        self._expect("program")
        program = self._program()
        self._expect(_END)
        return program

    # Tokens

    def fail(self, message: str) -> NoReturn:
        raise IRError(f"line {self._tokens[max(self._at - 1, 0)][1]}: {message}") from None

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead][0]

    def _take(self) -> str:
        if self._peek() == _END:
            self.fail("the text is cut off")
        self._at += 1
        return self._peek(-1)

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        self._at += found
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self.fail(f"expected {token}, found {self._take()}")

    def _convert(self, what: str, convert: Callable[[str], Any]) -> Any:
        token = self._take()
        try:
            return convert(token)
        except (ValueError, RuntimeError):
            self.fail(f"expected {what}, found {token}")

    def _integer(self) -> int:
        return self._convert("an integer", int)

    def _string(self) -> str:
        return self._convert("a string", lambda token: json.loads(token if token[0] == '"' else ""))

    def _device(self) -> torch.device:
        return self._convert("a device", lambda token: torch.device(token.strip('"')))

    def _list(self, item: Callable[[], Any], close: str) -> tuple[Any, ...]:
        items = []
        while not self._accept(close):
            items.append(item())
            if self._peek() != close:
                self._expect(",")
        return tuple(items)

    # Grammar

    def _program(self) -> Program:
        outer, self._scope = self._scope, {}
        self._expect("(")
        inputs = self._list(self._definition, ")")
        self._expect("{")
        ops, writes = [], {}
        while not self._accept("return"):
            if self._accept("write"):
                target = self._term()
                self._expect("=")
                writes[target] = self._term()
            else:
                ops.append(self._op())
        outputs = self._list(self._term, "}")
        self._scope = outer
        return Program(inputs, ops, outputs, writes)

    def _op(self) -> Op:
        results = () if self._peek(1) == "(" else self._list(self._definition, "=")
        name = self._take()
        try:
            target = operator(name)
        except IRError as error:
            self.fail(str(error))
        self._expect("(")
        args: dict[str, Any] = {}

        def argument() -> None:
            if self._peek(1) == "=":
                slot = self._take()
                self._take()
            elif len(args) < target.positional:
                slot = target.slots[len(args)]
            else:
                self.fail(f"{name} takes at most {target.positional} arguments by position")
            if slot in args:
                self.fail(f"{name} is given {slot} twice")
            args[slot] = self._term()

        self._list(argument, ")")
        return Op(target, args, results, self._origin() if self._accept("at") else NOWHERE)

    def _origin(self) -> Origin:
        file = self._string()
        self._expect(":")
        return Origin(file, self._integer(), self._string() if self._accept("in") else "")

    def _definition(self) -> Any:
        if self._accept("["):
            return self._list(self._definition, "]")
        if not self._peek().startswith("%"):
            return self._term()
        label = self._take()
        if label in self._scope:
            self.fail(f"{label} is defined twice")
        name = "" if self._peek() == ":" else self._string()
        self._expect(":")
        self._scope[label] = Value(self._type(), name, self._accept("stop"))
        return self._scope[label]

    def _sizes(self) -> tuple[int, ...]:
        self._expect("[")
        sizes = self._list(self._integer, "]")
        if min(sizes, default=0) < 0:
            self.fail("sizes and strides cannot be negative")
        return sizes

    def _type(self) -> TensorType:
        dtype = vars(torch).get(self._take())
        if not isinstance(dtype, torch.dtype):
            self.fail(f"expected a dtype, found {self._peek(-1)}")
        found = TensorType.contiguous(self._sizes(), dtype)
        if self._accept("strides"):
            found = found._replace(strides=self._sizes())
            if len(found.strides) != len(found.shape):
                self.fail("there must be one stride for each axis")
        if self._accept("on"):
            found = found._replace(device=self._device())
        if self._accept("sparse"):
            found = found._replace(sparse_bytes=self._integer())
        return found._replace(conj=self._accept("conj"), neg=self._accept("neg"))

    def _term(self) -> Any:
        if self._peek().startswith('"'):
            return self._string()
        token = self._take()
        if token.startswith("%"):
            return self._scope.get(token) or self.fail(f"{token} is not defined")
        if token == "[":
            return self._list(self._term, "]")
        if token == "program":
            return self._program()
        if token in _WORDS:
            return _WORDS[token]
        if token in ("type", "device", "complex"):
            return self._constructed(token)
        constant = vars(torch).get(token.removeprefix("torch."))
        if isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
            return constant
        self._at -= 1
        return self._convert(
            "a value or an attribute", int if token.lstrip("-").isdigit() else float
        )

    def _constructed(self, kind: str) -> Any:
        self._expect("(")
        item: Any
        if kind == "complex":
            real = self._convert("a number", float)
            self._expect(",")
            item = complex(real, self._convert("a number", float))
        else:
            item = self._type() if kind == "type" else self._device()
        self._expect(")")
        return item
