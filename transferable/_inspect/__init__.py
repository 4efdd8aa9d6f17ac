"""`describe`, and finding the tensors that no walk reaches."""
