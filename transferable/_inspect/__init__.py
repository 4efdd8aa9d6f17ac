"""Finding the tensors that no walk reaches."""
