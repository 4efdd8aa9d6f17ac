"""Moving, casting and copying."""
