"""Leaves out of matrix products the rows that cannot change a step's results, such as padding.

`mark_live_rows` proves which rows those are, as flags that the step computes from its batch. The
marks go through splitting and autodiff, and `skip_dead_rows` then gives them to the kernels. No
size depends on the flags, so one plan serves every batch.
"""

from lowtide.split.skipping.liveness import Marked, mark_live_rows
from lowtide.split.skipping.products import skip_dead_rows
from lowtide.split.skipping.spans import skip_dead_queries

__all__ = ["Marked", "mark_live_rows", "skip_dead_queries", "skip_dead_rows"]
