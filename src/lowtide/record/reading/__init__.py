"""Gives the model's Python the real values that it asks for, and makes them the step's own."""
