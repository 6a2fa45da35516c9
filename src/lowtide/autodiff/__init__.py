"""Reverse-mode differentiation on the IR."""

from lowtide.autodiff.reverse import backpropagate, grad
from lowtide.autodiff.templates import register_rule

__all__ = ["backpropagate", "grad", "register_rule"]
