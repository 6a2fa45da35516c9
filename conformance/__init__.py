"""Suites that hold lowtide against eager PyTorch on models and operators that others wrote."""

from __future__ import annotations

import os
from enum import Enum
from typing import NamedTuple

FUSE, DEVICE = "LOWTIDE_CONFORMANCE_FUSE", "LOWTIDE_CONFORMANCE_DEVICE"


def device() -> str:
    """Where models and batches go. Like `fuse`, it is in the environment."""
    return os.environ.get(DEVICE, "cpu")


def fuse() -> bool | str:
    """The `fuse=` of every step. It is in the environment, which a pipeline's ranks inherit."""
    return FUSE in os.environ or "auto"


class Verdict(Enum):
    EQUAL = "equal"
    SKIPPED = "beyond the mock"
    """Eager itself does not run on the mock."""
    REFUSED = "refused by name"
    FAILED = "failed"
    """An error that is not one of lowtide's refusals, or a budget that did not hold."""
    WRONG = "silently wrong"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""
