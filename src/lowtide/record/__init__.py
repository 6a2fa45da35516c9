"""Records a model's forward as IR, by running its Python on placeholders without storage."""

from lowtide.record.recording import record
from lowtide.record.trace import Bindings, Recording, Trace
from lowtide.record.tracer import Tracer

__all__ = ["Bindings", "Recording", "Trace", "Tracer", "record"]
