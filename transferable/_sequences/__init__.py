"""Grouping sequences, taking their padding off and putting it back. None of this needs a table."""
