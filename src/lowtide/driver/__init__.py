"""Takes a step through all the stages, and hands the results to Python and to autograd."""
