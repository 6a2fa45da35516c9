"""Renders plans as self-contained HTML. It takes plain numbers and knows nothing of programs."""
