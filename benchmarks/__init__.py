"""lowtide beside the other ways to save memory."""
