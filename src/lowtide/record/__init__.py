"""Runs a model's Python on tensors without storage, and writes down what it does."""

from lowtide.record.recording import Recording, record
from lowtide.record.tracer import Tracer

__all__ = ["Recording", "Tracer", "record"]
