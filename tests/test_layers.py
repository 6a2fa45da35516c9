"""Imports flow one way, and few files know the device's type or PyTorch's private names."""

import ast
import graphlib
import re
from pathlib import Path

import lowtide

SOURCE = Path(lowtide.__file__).parent
WITHOUT_TORCH = ["errors", "support", "planner", "schedules", "report"]
ORDER = [
    *WITHOUT_TORCH,
    *("_torch", "marks", "target", "ir", "record", "autodiff", "passes", "cost", "split", "fuse"),
    *("backends", "offload", "lower", "compiler", "ranks", "parameters", "runtime"),
    *("distributed", "api", "sizing"),
    *("driver", "hf", "cli", "__main__", "__init__"),
]
MAY_ASK_FOR_THE_DEVICE = {
    "backends": "all that the compiler asks of a device",
    "target.py": "typical speeds and the allocator's rounding, which the recorder needs too",
    "_torch/devices.py": "private functions that exist for one device only",
    "_torch/operators.py": "ATen asserts in another way on the CPU",
    "_torch/allocator.py": "the settings of CUDA's allocator",
    "ir/attention/fused.py": "each has its own kernel for a block of attention",
    "ir/attention/merging.py": "the shape of a causal block that its kernel takes",
    "ir/attention/plain.py": "the size of a block",
    "ir/facts.py": "ATen's kernels whose results differ by device",
    "ir/placement.py": "the host against an accelerator: scalars, streams and generators",
    "ir/shortcuts.py": "typing by running a kernel on the host",
    "ir/types.py": "the text of a type leaves out the CPU",
    "offload/disk.py": "the disk reaches the CPU's tensors directly, and others through a buffer",
    "offload/store.py": "the CPU's tensors are their own backings",
    "offload/options.py": "the size of that buffer",
    "split/skipping/host.py": "which labels and masks the host has",
    "split/skipping/kernels.py": "oneDNN's workspace",
    "split/skipping/parts.py": "what a call costs, and pinned memory",
    "record/state/draws.py": "the layout of each kind of generator's state",
    "record/reading/needs.py": "only the CPU has a serial `masked_select`",
    "record/reading/on_host.py": "reads that need not wait for an accelerator",
    "record/reading/seen.py": "copies to the host for Python to read",
    "parameters/checkpoints/state_dict.py": "a `state_dict` is on the CPU",
    "hf/waiting.py": "only an accelerator can be waited for",
    "ranks/transport.py": "gloo or NCCL",
}
ASKS = re.compile(
    r"""\.type (?:[!=]=|in|not in) \(?"|\.is_(?:cpu|cuda)\b|torch\.cuda\.|[!=]= _?CPU\b"""
)


def imports():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_the_tree_has_just_these_parts_and_no_crowded_folder():
    files = [path.relative_to(SOURCE) for path in SOURCE.rglob("*.py")]
    assert {path.parts[0].removesuffix(".py") for path in files} == set(ORDER)
    folders = [path.parent for path in files]
    assert max(map(folders.count, folders)) < 30


def test_no_part_imports_a_later_one():
    inner = {(part, name[1]) for part, name in imports() if name[0] == "lowtide"}
    inner = {(a, b) for a, b in inner if b != "__version__"}
    assert {part for part, _ in inner} > {"ir", "compiler"}
    assert not {(a, b) for a, b in inner if ORDER.index(b) > ORDER.index(a)}


def test_torch_is_imported_only_where_it_belongs():
    uses = [(part, name) for part, name in imports() if name[0] == "torch"]
    assert not {part for part, _ in uses} & {*WITHOUT_TORCH, "cli"}
    assert {part for part, name in uses if any(n.startswith("_") for n in name)} == {"_torch"}


def test_only_the_listed_places_ask_for_the_device_type():
    asking = [path for path in SOURCE.rglob("*.py") if ASKS.search(path.read_text())]
    names = {path.relative_to(SOURCE).as_posix() for path in asking}
    assert {re.sub("^backends/.*", "backends", name) for name in names} == {*MAY_ASK_FOR_THE_DEVICE}


def modules():
    """Each module's imports, those for type checking and inside functions included."""
    names = {
        ".".join(("lowtide", *p.relative_to(SOURCE).with_suffix("").parts)): p
        for p in SOURCE.rglob("*.py")
    }
    for name, path in names.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        named = (
            (
                f"{node.module}.{alias.name}",
                f"{node.module}.{alias.name}.__init__",
                node.module,
                f"{node.module}.__init__",
            )
            for node in nodes
            for alias in node.names
        )
        yield name, {next((each for each in own if each in names), None) for own in named} - {None}


def test_no_imports_go_in_a_circle():
    assert [*graphlib.TopologicalSorter(dict(modules())).static_order()]


def test_only_its_own_methods_assign_to_a_compiler():
    targets = (
        (path.name, ast.unparse(node.value))
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    assert not [(name, owner) for name, owner in targets if owner.lower().endswith("compiler")]


def test_only_the_table_and_the_stores_ask_where_a_tensor_lies():
    asking = {
        p.relative_to(SOURCE).parts[0] for p in SOURCE.rglob("*.py") if "store_of" in p.read_text()
    }
    assert asking == {"offload", "parameters"}
