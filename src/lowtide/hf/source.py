"""Reads other people's methods as syntax trees, and compiles them again with changes."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType


class Source:
    """A function's definition, within the tree of its module."""

    def __init__(self, code: CodeType, module: ast.Module) -> None:
        self._code, self._module = code, module
        (self.definition,) = (
            node
            for node in ast.walk(module)
            if isinstance(node, ast.FunctionDef)
            and (node.name, node.lineno) == (code.co_name, code.co_firstlineno)
        )

    @staticmethod
    def of(function: object) -> Source | None:
        """None unless the file's text compiles to the very code that the function runs."""
        if not isinstance(function, FunctionType):
            return None
        code = function.__code__
        try:
            source = Source(code, ast.parse("".join(linecache.getlines(code.co_filename))))
            return source if source.compiled() == code else None
        except (SyntaxError, ValueError):
            return None

    def compiled(self) -> CodeType:
        """The code of `definition` as it is now. Its module decides how names are looked up."""
        old, tree = self._code, ast.fix_missing_locations(self._module)
        codes = _within(compile(tree, old.co_filename, "exec", dont_inherit=True))
        place = old.co_qualname, old.co_firstlineno
        (new,) = (code for code in codes if (code.co_qualname, code.co_firstlineno) == place)
        return new


def _within(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _within(inner)


@cache
def only_passes_on(method: object) -> bool:
    """Whether it is `return super().method(*args, **kwargs)`, at most within `with self.name`."""
    if not (source := Source.of(method)):
        return False
    name, body = source.definition.name, source.definition.body
    match body:
        case [ast.With([ast.withitem(ast.Attribute(ast.Name("self")), None)], inner)]:
            body = inner
    expected = ["self, *args, **kwargs", f"return super().{name}(*args, **kwargs)"]
    return [*map(ast.unparse, [source.definition.args, *body])] == expected
