"""From what was registered to a plan for each class.

`register` adds *sources*, each a description of a class, to the `registry`. `precedence` ranks and
combines the sources of one class, and `derive` fills in the operations that they leave out. The
result is that class's `plan`, which `cache` keeps until a registration changes.
"""
