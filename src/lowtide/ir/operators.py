"""What an op applies: a kernel, its slots, and the facts that analyses look up."""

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


class Effect(IntEnum):
    """What an op does beside computing its results. Only `PURE` is false."""

    PURE = 0
    """Nothing: it may be dropped, repeated, merged with an equal op, or run to be measured."""
    ORDERED = 1
    """It runs exactly once, in its place among the other effects, even if no result is used."""
    COLLECTIVE = 2
    """It is ordered, and all ranks must run it at the same point."""


class Work(Enum):
    """How a kernel's time and workspace follow from its types."""

    STREAM = auto()
    """One pass over operands and results; it needs a workspace at every size or at none."""
    MATMUL = auto()
    BLOCKED_MATMUL = auto()
    """A product whose threads each copy blocks of a factor, at some sizes only."""
    CONVOLUTION = auto()
    SLABS = auto()
    """A convolution, or its backward, in `slabs` parts."""
    UNKNOWN = auto()


@dataclass(eq=False)
class Operator:
    """An ATen overload, a `torch.library` op, or one of lowtide's primitives.

    Every op has value semantics. One whose kernel writes a slot yields that slot's new contents
    as a further result and leaves the operand alone; lowering works in place where it can. One
    that draws takes a generator state in `rng` and yields the next state last.
    """

    name: str
    kernel: Callable[..., Any]
    slots: tuple[str, ...]
    positional: int
    """How many of `slots` may be passed by position."""
    defaults: dict[str, Any] = field(default_factory=dict)
    returned_slots: tuple[str | None, ...] = (None,)
    """For each thing that the kernel returns, the written slot that it is, or None."""
    overload: Any = None

    view_of: str | None = None
    """The slot whose storage all results share."""
    restrides: bool = False
    """A view that has its operand's first element, under other sizes and strides."""
    writes: Slots = ()
    shape_only: Slots = ()
    """Slots read for their type alone. A written one is overwritten whole."""
    any_device: tuple[str, ...] = ()
    """Slots that the kernel reads from whichever device they are on."""
    gradient_slots: tuple[str, ...] | None = None
    """The only slots that a gradient can reach; None for all."""
    draws: bool | Callable[[Arguments], bool] = False
    seeded_kernel: Callable[..., Any] | None = None
    """For an op that draws, its kernel or a twin that takes a `generator`, if there is one."""
    index_range: Callable[[Arguments], Sequence[IndexRange]] | None = None
    """The indices that the kernel checks, and fails on."""
    takes_zeros: bool = False
    """Zero is a valid element of each of its integer operands, so it can be measured on blanks."""
    effect: Effect = Effect.PURE
    accumulates: str | None = None
    """A slot with an input of the program, into whose own memory the kernel adds.

    Such an op runs exactly once, in any order, and no other kind of op may read that input.
    """
    mark: bool = False
    """Speaks only to differentiation, and is gone before lowering."""
    leaves_unset: bool = False
    """Its result holds whatever its memory did."""
    pointwise: bool = False
    affine: Literal["in all", "in each", "in the first"] | None = None
    """In which operands the op is linear but for a constant: all together, each alone, or one."""
    single_pass: bool = False
    """Reads each element once before writing its result, so it may write over an operand."""
    rowwise: tuple[str, ...] = ()
    """Slots whose rows along `dim` give the result's rows, each on its own."""
    pieces: int = 0
    """The kernel works through its result a few rows at a time, in so many buffers."""
    scratch: int | None = None
    """The most workspace that the kernel could need, if that is known."""
    more_workspace: Callable[[Arguments], int] = lambda args: 0
    """The most that other contents of its operands add to the workspace that it takes on blanks."""
    work: Work = Work.UNKNOWN
    sized_by_kernel: Callable[[Arguments], bool] = lambda args: False
    """The meta kernel gives wrong types, so they are read off a run on zeros."""
    retype: Callable[[Arguments, tuple[Any, ...]], tuple[Any, ...]] | None = None
    """Corrects the inferred types, where the meta kernel has other strides or devices."""
    reserve: int | None = None
    """The position of a result whose size the library chooses, and that only it reads."""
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
        """`args` as a call would have them: by position as far as possible, then by name."""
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
