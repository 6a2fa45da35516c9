"""The state that a forward changes beside its tensors: modules, generators and the process."""
