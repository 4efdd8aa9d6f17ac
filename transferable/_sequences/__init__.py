"""Taking padding off sequences, and putting it back. None of this needs a table."""
