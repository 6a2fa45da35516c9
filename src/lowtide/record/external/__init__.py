"""Work that leaves PyTorch's dispatcher: collectives and Triton's launches."""
