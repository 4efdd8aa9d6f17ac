"""Checking all the writes of a `put` before the first is made."""
