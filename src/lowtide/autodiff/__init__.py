"""Reverse-mode differentiation: appends a program's backward, using a gradient rule per op."""

from lowtide.autodiff.reverse import backpropagate, grad
from lowtide.autodiff.templates import register_rule

__all__ = ["backpropagate", "grad", "register_rule"]
