"""`manifest.json`, which says what a buffer's folder holds. The manual describes its keys."""

import json
from pathlib import Path
from typing import Any, Self

from attrs import asdict, field, frozen
from attrs.validators import deep_iterable, deep_mapping, instance_of

from transferable._storage.buffers.constants import digest_of, is_same_constant
from transferable._storage.buffers.needs import Needs
from transferable._storage.buffers.refusals import OPEN_AS_MADE, RESTORE, refusal

MANIFEST = "manifest.json"
_FORMAT = 1

_is_text = instance_of(str)
_is_shape = deep_iterable(instance_of(int), instance_of(list))
_is_text_by_field = deep_mapping(_is_text, _is_text, instance_of(dict))


@frozen
class Entry:
    """One tensor, as the manifest lists it."""

    dtype: str = field(validator=_is_text)
    shape: list[int] = field(validator=_is_shape)
    axis: int = field(validator=instance_of(int))

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + (f" under Axis({self.axis})" if self.axis else "")


@frozen
class Manifest:
    """The contents of `manifest.json`. The keys of each dict are fields.

    Attributes:
        shape: The sizes of the batch dimensions.
        tensors: The tensors, in the order of their files. The first is in `0.npy`.
        constants: The text of each value of the whole batch that is no tensor.
        digests: A hash of the value with which each tensor of the whole batch started. Release
            0.3 wrote none.
    """

    shape: list[int] = field(validator=_is_shape)
    tensors: dict[str, Entry]
    constants: dict[str, str] = field(validator=_is_text_by_field)
    digests: dict[str, str] = field(validator=_is_text_by_field)

    @classmethod
    def of(cls, needs: Needs) -> Self:
        tensors, digests = {}, {}
        for name, tensor in needs.tensors.items():
            tensors[name] = Entry(str(tensor.dtype), list(tensor.shape), tensor.axis)
            if tensor.initial is not None:
                digests[name] = digest_of(tensor.initial)
        return cls(list(needs.shape), tensors, needs.constants, digests)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        tensors = {
            each["field"]: Entry(each["dtype"], each["shape"], each["axis"])
            for each in content["tensors"]
        }
        if len(tensors) != len(content["tensors"]):
            raise ValueError("a field is listed twice")
        return cls(content["shape"], tensors, content["constants"], content.get("digests", {}))

    def to_json(self) -> dict[str, Any]:
        tensors = [{"field": name, **asdict(entry)} for name, entry in self.tensors.items()]
        return {"format": _FORMAT, **asdict(self), "tensors": tensors}


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] == _FORMAT:
            return Manifest.from_json(content)
        is_newer = content["format"] > _FORMAT
    except (IsADirectoryError, ValueError, LookupError, TypeError, RecursionError):
        is_newer = False
    if is_newer:
        raise refusal(folder, f"has format {content['format']}", "Upgrade transferable to read it.")
    raise refusal(folder, f"has a damaged {MANIFEST}, or is no buffer", RESTORE)


def check_match(folder: Path, stored: Manifest, wanted: Manifest) -> None:
    """Refuse a call that asks for another buffer than the one in `folder`."""
    if stored.shape != wanted.shape:
        problem = f"holds a buffer of the shape {stored.shape}, not {wanted.shape}"
        raise refusal(folder, problem, OPEN_AS_MADE)
    old: dict[str, object] = {**stored.tensors}
    new: dict[str, object] = {**wanted.tensors}
    # A constant that only one side has is no difference, since no stored value is lost with it.
    for name, text in wanted.constants.items():
        if not is_same_constant(stored.constants.get(name, text), text):
            old[name], new[name] = stored.constants[name], text
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            problem = (
                f"has {old.get(name, 'nothing')} at {name}, where this sample needs "
                f"{new.get(name, 'nothing')}"
            )
            raise refusal(folder, problem, OPEN_AS_MADE)
