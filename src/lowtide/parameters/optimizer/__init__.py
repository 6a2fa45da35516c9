"""The user's optimizer, run inside the step."""
