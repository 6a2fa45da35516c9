"""Operators: a kernel, its slots (named parameters), and the facts that analyses look up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, Literal, NamedTuple

Arguments = Mapping[str, Any]
Slots = tuple[str, ...] | Callable[[Arguments], tuple[str, ...]]
"""Slot names, or a function that picks them from an op's arguments."""

RNG = "rng"
"""The extra slot through which a random op takes its generator's state."""


class IndexRange(NamedTuple):
    """An operand whose elements must lie in `range(low, high)`, or equal `ignored`."""

    indices: Any
    low: int
    high: int
    ignored: int | None = None


class Streamed(NamedTuple):
    """What an op costs that reads from slower memory or other ranks. It cannot be measured."""

    slot: str | None
    """That of an input which is left where it lies, and read in blocks."""
    multiplications: int
    transfer_seconds: float
    workspace: int


class Trial(NamedTuple):
    """A small op to measure in place of a large one: a part of it, with the largest workspace."""

    operator: Operator
    args: Arguments
    parts: float
    """How many such parts a usual call has."""
    more_workspace: int


class Effect(IntEnum):
    """An op's side effect. Only `PURE` is falsy."""

    PURE = 0
    """No effect: the op may be dropped, repeated, merged with an equal op, or run to measure it."""
    ORDERED = 1
    """The op runs exactly once, in order with the other effects, even if no result is used."""
    COLLECTIVE = 2
    """Like `ORDERED`, and all ranks must run the op at the same point."""


class Work(Enum):
    """The kind of work that a kernel does, which selects the model of its time and workspace."""

    STREAM = auto()
    """One pass over operands and results; whether it needs a workspace follows from layouts."""
    MATMUL = auto()
    BLOCKED_MATMUL = auto()
    """A matmul whose threads each copy blocks of a factor, at some sizes only."""
    GROUPED_MATMUL = auto()
    """A matmul for each group of rows or columns, with a factor of its own."""
    QUANTIZED_MATMUL = auto()
    """A matmul of `A` with a packed weight, which the kernel may dequantise whole."""
    CONVOLUTION = auto()
    SLABS = auto()
    """A convolution, or its backward, computed in `slabs` parts."""
    NONE = auto()
    """No kernel runs, as at a request to the host or the start of a loop."""
    UNKNOWN = auto()


@dataclass(eq=False)
class Operator:
    """An ATen overload, a `torch.library` op, or one of lowtide's primitives.

    Every op has value semantics. If its kernel writes a slot, the op returns the new contents as
    an extra result and leaves the operand unchanged; lowering works in place where it can. A
    random op takes a generator state in `rng` and returns the next state as its last result.
    """

    name: str
    kernel: Callable[..., Any]
    slots: tuple[str, ...]
    positional: int
    """How many of `slots` may be passed by position."""
    defaults: dict[str, Any] = field(default_factory=dict)
    returned_slots: tuple[str | None, ...] = (None,)
    """For each return value of the kernel, the written slot that it aliases, or None."""
    overload: Any = None

    view_of: str | None = None
    """The slot whose storage all results share."""
    restrides: bool = False
    """The op is a view that changes sizes and strides but keeps the storage offset."""
    writes: Slots = ()
    shape_only: Slots = ()
    """Slots of which only the type is read. One that is also written is overwritten entirely."""
    any_device: tuple[str, ...] = ()
    """Slots that the kernel reads from whichever device they are on."""
    gradient_slots: tuple[str, ...] | None = None
    """The only slots that a gradient can reach; None for all."""
    draws: bool | Callable[[Arguments], bool] = False
    seeded_kernel: Callable[..., Any] | None = None
    """For a random op, the kernel or equivalent overload that takes a `generator`, if any."""
    index_range: Callable[[Arguments], Sequence[IndexRange]] | None = None
    """The index operands that the kernel checks, with their valid ranges."""
    takes_zeros: bool = False
    """Zero is valid in every integer operand, so the op can be measured on dummy inputs."""
    dummies: Callable[[Arguments], dict[str, Any]] = lambda args: {}
    """By slot, the operands to measure it on where zeros would leave it no work."""
    trial: Callable[[Arguments], Trial | None] = lambda args: None
    effect: Effect = Effect.PURE
    accumulates: str | None = None
    """The slot of the totals that the kernel adds into, in place.

    Such an op runs exactly once, in any order. No other kind of op may read a total, unless it
    also takes the tokens of all that add into it.
    """
    mark: bool = False
    """The op is an annotation for autodiff, and is removed before lowering."""
    leaves_unset: bool = False
    """The result is uninitialised memory, as with `empty`."""
    pointwise: bool = False
    affine: Literal["in all", "in each", "in the first"] | None = None
    """The operands in which the op is affine: all jointly, each separately, or the first."""
    single_pass: bool = False
    """The kernel reads each element once before writing it, so it may overwrite an operand."""
    rowwise: tuple[str, ...] = ()
    """Slots whose rows along `dim` each determine one row of the result, as in softmax."""
    pieces: int = 0
    """For a kernel that works a few rows at a time, how many buffers of that size it needs."""
    scratch: Callable[[Arguments], int] | None = None
    """The most workspace that the kernel could need, if that is known."""
    more_workspace: Callable[[Arguments], int] = lambda args: 0
    """The most workspace that real data can need beyond what is measured on dummy inputs."""
    streams: Callable[[Arguments], Streamed] | None = None
    """For a kernel that takes data where it lies, off the device."""
    result_bytes: Callable[[Arguments], tuple[int, ...]] | None = None
    """What the results take on the device, where their types do not tell."""
    work: Work = Work.UNKNOWN
    sized_by_kernel: Callable[[Arguments], bool] = lambda args: False
    """Whether the meta kernel gives wrong types, so that they must come from a run on zeros."""
    sized_without: str | None = None
    """Where data decides the types of the results, a slot whose contents play no part in that."""
    retype: Callable[[Arguments, tuple[Any, ...]], tuple[Any, ...]] | None = None
    """Corrects the inferred types where the meta kernel gets strides or devices wrong."""
    reserve: int | None = None
    """The position of an opaque result, such as cuDNN's reserve, that the library sizes itself."""
    result_types: Callable[..., tuple[Any, ...]] | None = None
    """Replaces inference, for a kernel that cannot run without data."""

    def complete(self, args: Arguments) -> Arguments:
        return {**self.defaults, **args}

    def written_slots(self, args: Arguments) -> tuple[str, ...]:
        return self._filled(self.writes, args)

    def shape_slots(self, args: Arguments) -> tuple[str, ...]:
        return self._filled(self.shape_only, args)

    def is_random(self, args: Arguments) -> bool:
        return self.draws(self.complete(args)) if callable(self.draws) else self.draws

    def split(self, args: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """Split `args` into positional and keyword arguments, with as many positional as can be."""
        named, ordered = dict(args), []
        for slot in self.slots[: self.positional]:
            if slot not in named:
                break
            ordered.append(named.pop(slot))
        return ordered, named

    def _filled(self, slots: Slots, args: Arguments) -> tuple[str, ...]:
        if not slots:
            return ()
        names = slots(self.complete(args)) if callable(slots) else slots
        return tuple(name for name in names if args.get(name) is not None)

    def __repr__(self) -> str:
        return self.name
