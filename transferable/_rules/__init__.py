"""`Keep`, `Axis` and `Pad`, from annotations and arguments.

`keep` defines the rules, `annotations` and `arguments` read them, and `rules` works out which of
them hold at each place in a batch.
"""
