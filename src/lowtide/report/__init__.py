"""Plans as self-contained HTML. It is given figures, and knows nothing of programs."""
