"""`Keep`, `Axis` and `Pad`, from annotations and arguments."""
