"""Every error that lowtide raises on purpose."""

from __future__ import annotations


class LowtideError(Exception):
    """The base of all lowtide's errors."""


class ArgumentError(LowtideError, ValueError):
    """An argument, or a file that it names, is invalid."""


class CaptureError(LowtideError):
    """The model does something that lowtide cannot reproduce exactly."""


class IRError(LowtideError):
    """A program, or its text, is malformed."""


class KernelError(LowtideError, RuntimeError):
    """A kernel failed while a compiled step ran. The kernel's own error is the cause."""


class OffloadError(LowtideError, RuntimeError):
    """The disk or the host's memory failed to take a tensor, or to give it back."""


class RankError(LowtideError, RuntimeError):
    """A rank failed, is gone or disagrees with the others."""


class PipelineError(RankError):
    """A pipeline's schedule is invalid, or one of its ranks failed, is gone or disagrees."""


class VerificationError(LowtideError):
    """`verify` found that a step's results differ from eager PyTorch's."""


class BudgetError(LowtideError):
    """No plan was found within the budget. `minimum_bytes` is a budget that works.

    If a value that the model's Python reads does not fit, it is the budget that computes that.
    """

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])
