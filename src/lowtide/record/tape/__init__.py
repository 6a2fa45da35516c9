"""Records a forward cheaply where it repeats the calls of an earlier one.

A tape lists the calls that a forward made to PyTorch's Python functions, with the ops that each led
to. While a later forward makes the same calls, each is answered with empty placeholders, and no op
is dispatched. At the first difference, the calls so far are recorded in full, and so is the rest.
"""

from lowtide.record.tape.tape import Tapes
from lowtide.record.tape.taping import Restart, Taping

__all__ = ["Restart", "Tapes", "Taping"]
