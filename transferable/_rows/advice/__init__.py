"""Offering `keep=` lines for a batch that was refused. A call that succeeds runs none of it."""
