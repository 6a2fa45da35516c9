"""Turns a comparison with eager into a verdict."""

from __future__ import annotations

from collections.abc import Callable
from traceback import format_exc

import torch

import lowtide
from benchmarks import meter
from conformance import Outcome, Verdict, device


class OverBudget(Exception):
    pass


def peak_bytes(run: Callable[[], object]) -> int:
    """On the device that the suite runs on."""
    return meter.peak_bytes(run) if device() == "cpu" else meter.device_peaks(run)[0]


def judge(run: Callable[[], object], expected: object, tolerance: float = 1e-4) -> Outcome:
    try:
        actual = run()
    except lowtide.CaptureError as error:
        return Outcome(Verdict.REFUSED, str(error))
    except Exception as error:
        return Outcome(Verdict.FAILED, f"{type(error).__name__}: {error}\n{format_exc()}")
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return Outcome(Verdict.WRONG, str(error))
    return Outcome(Verdict.EQUAL)


def worst(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: list(Verdict).index(outcome.verdict))
