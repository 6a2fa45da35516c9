"""Parses IR text into a program. `docs/ir.md` describes the format."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, NoReturn

import torch

from lowtide.errors import IRError
from lowtide.ir.printer import HEADER, VERSION
from lowtide.ir.program import Program
from lowtide.ir.registry import operator
from lowtide.ir.requests import REQUESTS, Request
from lowtide.ir.ssa import NOWHERE, Op, Origin, Value
from lowtide.ir.types import TensorType
from lowtide.ir.verifier import verify

MOST_CHARACTERS = 64 << 20
MOST_DEPTH = 100
MOST_AXES = 64
_MOST_ELEMENTS = 2**63 - 1
_MOST_SHOWN = 60

# A string matches even if it is not closed, so that no character is scanned twice.
_TOKEN = re.compile(r'\n|#.*|"(?:[^"\\\n]++|\\.)*+(?P<closed>")?|%\w+|[\w.+-]+|\S')
_WORDS = {"None": None, "True": True, "False": False}
_END = "the end of the text"


def parse(text: str) -> Program:
    """Parse `text` and verify the program."""
    if len(text) > MOST_CHARACTERS:
        raise IRError(f"the text has {len(text):,} characters; the limit is {MOST_CHARACTERS:,}")
    program = _Parser(text.removeprefix("\ufeff")).document()
    verify(program)
    return program


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    """Yield each token with its line, then `_END` for ever. Lazy, so an error stops the scan."""
    line = 1
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token[0] == '"' and not match["closed"]:
            raise IRError(f'line {line}: the string {_shown(token)} is not closed; end it with "')
        elif token[0] != "#":
            yield token, line
    while True:
        yield _END, line


def _shown(token: str) -> str:
    return token.rstrip() if len(token) <= _MOST_SHOWN else f"{token[:_MOST_SHOWN]}..."


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._ahead = [next(self._tokens), next(self._tokens)]
        self._line = self._ahead[0][1]
        """The line of the token last taken."""
        self._depth = 0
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
        raise IRError(f"line {self._line}: {message}") from None

    def _peek(self, ahead: int = 0) -> str:
        return self._ahead[ahead][0]

    def _take(self) -> str:
        if self._peek() == _END:
            self.fail("the text is cut off")
        token, self._line = self._ahead.pop(0)
        self._ahead.append(next(self._tokens))
        return token

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        if found and token != _END:
            self._take()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self.fail(f"expected {token}, found {_shown(self._take())}")

    def _convert(self, what: str, convert: Callable[[str], Any], token: str = "") -> Any:
        token = token or self._take()
        try:
            return convert(token)
        except (ValueError, RuntimeError):
            self.fail(f"expected {what}, found {_shown(token)}")

    def _integer(self) -> int:
        return self._convert("an integer", int)

    def _string(self) -> str:
        return self._convert("a string", lambda token: json.loads(token if token[0] == '"' else ""))

    def _device(self) -> torch.device:
        return self._convert("a device", lambda token: torch.device(token.strip('"')))

    def _descend(self, levels: int) -> None:
        self._depth += levels
        if self._depth > MOST_DEPTH:
            self.fail(f"brackets are nested too deeply; the limit is {MOST_DEPTH} levels")

    def _list(self, item: Callable[[], Any], close: str) -> tuple[Any, ...]:
        self._descend(1)
        items = []
        while not self._accept(close):
            items.append(item())
            if self._peek() != close:
                self._expect(",")
        self._descend(-1)
        return tuple(items)

    # Grammar

    def _program(self) -> Program:
        outer, self._scope = self._scope, {}
        self._descend(1)
        self._expect("(")
        inputs = self._list(self._definition, ")")
        self._expect("{")
        ops, writes = [], {}
        while not self._accept("return"):
            if self._accept("write"):
                target = self._operand()
                self._expect("=")
                writes[target] = self._operand()
            else:
                ops.append(self._op())
        outputs = self._list(self._term, "}")
        self._scope = outer
        self._descend(-1)
        return Program(inputs, ops, outputs, writes)

    def _operand(self) -> Value:
        label = self._take()
        if not label.startswith("%"):
            self.fail(f"expected a value, found {_shown(label)}")
        return self._scope.get(label) or self.fail(f"{_shown(label)} is not defined")

    def _op(self) -> Op:
        results = () if self._peek(1) == "(" else self._list(self._definition, "=")
        name = self._take()
        try:
            target = operator(name)
        except Exception:  # PyTorch's lookup fails on odd names with errors of several classes.
            self.fail(f"there is no operator {_shown(name)}")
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
                self.fail(f"{name} is given {_shown(slot)} twice")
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
            self.fail(f"{_shown(label)} is defined twice")
        name = "" if self._peek() == ":" else self._string()
        self._expect(":")
        self._scope[label] = Value(self._type(), name, self._accept("stop"))
        return self._scope[label]

    def _sizes(self) -> tuple[int, ...]:
        self._expect("[")
        sizes = self._list(self._integer, "]")
        if min(sizes, default=0) < 0:
            self.fail("sizes and strides cannot be negative")
        if len(sizes) > MOST_AXES:
            self.fail(f"a tensor has {len(sizes)} axes; the limit is {MOST_AXES}")
        if max(sizes, default=0) > _MOST_ELEMENTS:
            self.fail("a size or stride is past PyTorch's limit of 2^63 - 1")
        return sizes

    def _type(self) -> TensorType:
        dtype = vars(torch).get(name := self._take())
        if not isinstance(dtype, torch.dtype):
            self.fail(f"expected a dtype, found {_shown(name)}")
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
        if self._peek().startswith("%"):
            return self._operand()
        token = self._take()
        if token == "[":
            return self._list(self._term, "]")
        if token == "program":
            return self._program()
        if token in _WORDS:
            return _WORDS[token]
        if token in REQUESTS:
            return self._request(token)
        if token in ("type", "device", "complex"):
            return self._constructed(token)
        constant = vars(torch).get(token.removeprefix("torch."))
        if isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
            return constant
        number = int if token.lstrip("-").isdigit() else float
        return self._convert("a value or an attribute", number, token)

    def _request(self, name: str) -> Request:
        self._expect("(")
        numbers, count = self._list(self._integers, ")"), len(fields(REQUESTS[name]))
        if len(numbers) != count:
            self.fail(f"{name} takes {count} integers, not {len(numbers)}")
        return REQUESTS[name](*numbers)

    def _integers(self) -> Any:
        return self._list(self._integer, "]") if self._accept("[") else self._integer()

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
