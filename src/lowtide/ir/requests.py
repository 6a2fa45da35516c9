"""Requests: the points at which a running program stops and lets the host do something.

A `lowtide.host` op carries one. The generated code yields it with the op's operands, and whoever
runs the code answers with the op's results.
"""

from dataclasses import dataclass
from typing import ClassVar

HOOK_COPIES = 3
"""A hook gets its own copy of a gradient, and is allowed two more for its work."""


@dataclass(frozen=True)
class Request:
    """What a program asks of the host. It runs once, and after all earlier blocking requests."""

    blocks: ClassVar[bool] = True
    """Whether later requests wait for this one. If not, the planner may put it off."""

    def host_bytes(self, handed: int) -> int:
        """The most that the host allocates to serve it, given operands of `handed` bytes."""
        return 0


@dataclass(frozen=True)
class Publish(Request):
    """Hands over the forward's results. Unless the step is seeded, gets their gradients back."""


@dataclass(frozen=True)
class Callback(Request):
    """Calls Python, such as a gradient hook. `number` indexes the call's list of callbacks."""

    number: int

    def host_bytes(self, handed: int) -> int:
        return HOOK_COPIES * handed


@dataclass(frozen=True)
class Finish(Request):
    """Gives the host `workspace` bytes once the operands exist, as for an optimizer's step."""

    blocks = False
    workspace: int

    def host_bytes(self, handed: int) -> int:
        return self.workspace


@dataclass(frozen=True)
class Deliver(Request):
    """Hands over the gradient of the receiver with this index, and gives it `workspace` bytes."""

    blocks = False
    receiver: int
    workspace: int

    def host_bytes(self, handed: int) -> int:
        return self.workspace


@dataclass(frozen=True)
class Import(Request):
    """Gets the activations that earlier stages of a pipeline have sent."""


@dataclass(frozen=True)
class Export(Request):
    """Hands over activations or gradients, to be sent to other stages of a pipeline."""


@dataclass(frozen=True)
class Pause(Request):
    """Ends one of a stage's jobs. The first pause gets the later stages' gradients back."""


REQUESTS = {k.__name__: k for k in (Publish, Callback, Finish, Deliver, Import, Export, Pause)}
"""By their names in IR text."""
