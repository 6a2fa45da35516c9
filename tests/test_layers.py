"""Imports flow one way, and PyTorch's private modules are named in one file."""

import ast
from pathlib import Path

import lowtide

SOURCE = Path(lowtide.__file__).parent
ORDER = [
    "errors",
    "support",
    "planner",
    "schedules",
    "report",
    "_torch",
    "allocator",
    "metering",
    "marks",
    "ir",
    "record",
    "autodiff",
    "passes",
    "cost",
    "split",
    "fuse",
    "lower",
    "compiler",
    "runtime",
    "distributed",
    "api",
    "driver",
    "hf",
    "sizing",
    "cli",
    "__main__",
]


def imports():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_no_part_imports_a_later_one():
    inner = {(part, name[1]) for part, name in imports() if name[0] == "lowtide"}
    inner = {(a, b) for a, b in inner if a != "__init__" and b != "__version__"}
    assert {part for part, _ in inner} > {"ir", "driver"}
    assert not {(a, b) for a, b in inner if ORDER.index(b) > ORDER.index(a)}


def test_torch_is_imported_only_where_it_belongs():
    uses = [(part, name) for part, name in imports() if name[0] == "torch"]
    assert not {part for part, _ in uses} & {*ORDER[: ORDER.index("_torch")], "cli"}
    assert {part for part, name in uses if any(n.startswith("_") for n in name)} == {"_torch"}
