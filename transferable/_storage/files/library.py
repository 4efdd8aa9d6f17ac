"""The safetensors library, which is an optional extra."""

from typing import Any


def safetensors() -> Any:
    """The package, with its `torch` module."""
    try:
        import safetensors.torch
    except ImportError as error:
        error.add_note("save and load need it: pip install 'safetensors>=0.8' numpy")
        raise
    return safetensors
