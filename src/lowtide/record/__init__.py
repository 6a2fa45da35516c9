"""Runs a model's Python on tensors without storage, and writes down what it does."""

from lowtide.record.recording import record
from lowtide.record.trace import Bindings, Recording, Trace
from lowtide.record.tracer import Tracer

__all__ = ["Bindings", "Recording", "Trace", "Tracer", "record"]
