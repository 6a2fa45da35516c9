"""What a recording takes from autograd: the flow of gradients, `Function`s and hooks."""
