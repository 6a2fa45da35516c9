"""The tensors of a recording: placeholders, real inputs, and how they share memory."""
