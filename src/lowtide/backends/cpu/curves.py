"""Rational approximations of tanh and GELU, which take a third of the library's time on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from lowtide.passes.decomposition import widened

aten = torch.ops.aten


class _Odd(NamedTuple):
    """The odd function x * above(x²) / below(x²), or ±`top` past `reach`. Lowest degree first."""

    above: Sequence[float]
    below: Sequence[float]
    reach: float
    top: float

    def __call__(self, x: Tensor) -> Tensor:
        x = widened(x).clamp(-self.reach, self.reach)
        square = x * x
        above, below = _polynomial(self.above, square), _polynomial(self.below, square)
        return torch.where(x.abs() == self.reach, x / self.reach * self.top, x * above / below)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _lambert(depth: int) -> tuple[list[float], list[float]]:
    """The numerator and denominator of tanh's continued fraction, cut at `depth`."""
    above, below = Polynomial([1.0]), Polynomial([2.0 * depth + 1])
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return (above / below.coef[0]).coef.tolist(), (below / below.coef[0]).coef.tolist()


_TANH = _Odd(*_lambert(13), reach=8.0, top=1.0)
# Minimax fits to the normal distribution function and to GELU's slope, each less one half.
_NORMAL = _Odd(
    (0.398942232, 0.0338527672, 0.00467726821, 0.00016882694, 6.35212882e-06, 2.2749326e-08),
    (1, 0.251522213, 0.028645942, 0.00188445207, 7.36479196e-05, 1.19750359e-06),
    reach=5.5,
    top=0.5,
)
_GELU_SLOPE = _Odd(
    (0.797884524, -0.0307434388, 0.0142091736, 2.418431e-05, 3.58505749e-05, 1.90885018e-07),
    (1, 0.294805706, 0.041064702, 0.00352876238, 0.00019351994, 8.88747581e-06),
    reach=6.0,
    top=0.5,
)


def _suits(x: Tensor) -> bool:
    return x.dtype != torch.float64


def tanh(self: Tensor) -> Tensor:
    """tanh, accurate to four units in the last place."""
    return _TANH(self).clamp(-1, 1) if _suits(self) else self.tanh()


def gelu(self: Tensor, approximate: str = "none") -> Tensor:
    """GELU. The factor that multiplies the input is accurate to 3e-7, like ATen's."""
    if approximate == "none" and _suits(self):
        return widened(self) * (0.5 + _NORMAL(self))
    return aten.gelu(self, approximate=approximate)


def gelu_backward(grad_output: Tensor, self: Tensor, approximate: str = "none") -> Tensor:
    """GELU's gradient. The slope is accurate to 5e-7, and ATen's to 4e-7."""
    if approximate == "none" and _suits(self):
        return widened(grad_output) * (0.5 + _GELU_SLOPE(self))
    return aten.gelu_backward(grad_output, self, approximate=approximate)
