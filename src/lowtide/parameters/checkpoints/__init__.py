"""Saves and loads the table's weights, with the optimizer's state and the generators."""
