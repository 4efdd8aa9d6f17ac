"""A batch in one safetensors file: its tensors by name, and all the rest as JSON.

`docs/files.md` describes the format. Users' data lies in these files, so every node that a release
wrote must stay readable, and a new kind of node needs a new format version.
"""
