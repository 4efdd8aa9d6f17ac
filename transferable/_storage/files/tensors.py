"""The tensors of a file: their names, their nodes, and the form in which safetensors takes them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Parameter

from transferable._messages.errors import StructureError
from transferable._messages.formatting import instance_of
from transferable._storage.files.nodes import Node, expect

Tensors: TypeAlias = Mapping[str, Tensor]

# The dtypes of safetensors, by name, since an older torch lacks some.
_STORED_AS_THEY_ARE = {
    f"torch.{name}"
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "float8_e8m0fnu"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    )
}
# The complex dtypes that safetensors lacks. Each element is stored as two real numbers.
_STORED_AS_PAIRS = (torch.complex32, torch.complex128)


class TensorWriter:
    """Collects the tensors of one batch under readable names."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        # Each tensor that was added and its node, by the elements that the tensor shows.
        self._added: dict[Hashable, tuple[Tensor, Node]] = {}
        # How often each name was asked for. safetensors reserves the name `__metadata__`.
        self._uses = Counter({"__metadata__": 1})

    def write(self, tensor: Tensor, keys: Sequence[Hashable]) -> Node:
        """The node of a tensor that lies at `keys`. Tied weights get one name."""
        _check_class(tensor)
        _check_elements(tensor)
        identity = _identity_of(tensor)
        if identity not in self._added:
            self._added[identity] = tensor, self._add(tensor, keys)
        node = self._added[identity][1]
        if type(tensor) is Parameter:
            return {"parameter": {"data": node, "requires_grad": tensor.requires_grad}}
        return node

    def for_safetensors(self) -> dict[str, Tensor]:
        """The tensors by name: on the host, contiguous, and with no memory in common."""
        ready = {name: tensor.cpu().contiguous() for name, tensor in self._tensors.items()}
        end = 0
        for name, tensor in sorted(ready.items(), key=lambda item: item[1].data_ptr()):
            if tensor.data_ptr() < end:
                ready[name] = tensor.clone()
            else:
                end = tensor.data_ptr() + tensor.nbytes
        return ready

    def _add(self, tensor: Tensor, keys: Sequence[Hashable]) -> Node:
        name, tensor = self._new_name(keys), tensor.resolve_conj().resolve_neg()
        is_pairs = tensor.dtype in _STORED_AS_PAIRS
        self._tensors[name] = torch.view_as_real(tensor) if is_pairs else tensor
        return {"complex_tensor" if is_pairs else "tensor": name}

    def _new_name(self, keys: Sequence[Hashable]) -> str:
        """The keys joined by dots, with a number if another tensor has that name."""
        # A key may hold half a surrogate pair, as a file's name can, and UTF-8 cannot.
        joined = ".".join(map(str, keys)).encode(errors="backslashreplace").decode() or "batch"
        while True:
            self._uses[joined] += 1
            name = joined if self._uses[joined] == 1 else f"{joined}#{self._uses[joined]}"
            if name not in self._tensors:
                return name


def _identity_of(tensor: Tensor) -> Hashable:
    """What two tensors have in common if they show the same elements of the same memory."""
    if not (address := tensor.data_ptr()):  # An empty tensor has no address, nor has one on XLA.
        return id(tensor)
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, address, view


def _check_class(tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise StructureError(
            "a file cannot hold this tensor, since it is lazy, and has no values yet. Run its "
            "module once first."
        )
    if type(tensor) not in (Tensor, Parameter):
        raise StructureError(
            f"a file holds plain tensors, and this is {instance_of(type(tensor))}. Save its "
            ".as_subclass(torch.Tensor), and what else it knows in fields of their own."
        )
    for name in vars(tensor):
        if not name.startswith("_"):
            raise StructureError(
                f"a file would lose this tensor's attribute {name!r}. Save its .detach(), and the "
                "attribute in a field of its own."
            )


def _check_elements(tensor: Tensor) -> None:
    if tensor.is_nested:
        problem, cure = "is nested", "Save Rows of its .unbind()."
    elif tensor.layout is not torch.strided:
        problem, cure = "is not dense", "Save its .to_dense(), or its indices and values."
    elif tensor.is_quantized:
        problem, cure = "is quantized", "Save its .dequantize()."
    elif tensor.is_meta:
        problem, cure = "is on the meta device, and has no values", "Save its .shape."
    elif str(tensor.dtype) not in _STORED_AS_THEY_ARE and tensor.dtype not in _STORED_AS_PAIRS:
        problem, cure = f"is of {tensor.dtype}", "Save its .view(torch.uint8)."
    else:
        return
    raise StructureError(f"a file cannot hold this tensor, since it {problem}. {cure}")


def readers_for(named: Tensors) -> dict[str, Callable[[Any], Tensor]]:
    """The reader for each tag of a tensor. Equal nodes give one object, so ties are kept."""
    plain: dict[str, Callable[[Any], Tensor]] = {
        "tensor": named.__getitem__,
        "complex_tensor": cache(lambda name: torch.view_as_complex(named[name])),
    }

    @cache
    def parameter(tag: str, name: str, requires_grad: bool) -> Tensor:
        return Parameter(plain[tag](name), requires_grad)

    def read_parameter(content: Any) -> Tensor:
        [(tag, name)] = expect(dict, content["data"]).items()
        return parameter(tag, name, expect(bool, content["requires_grad"]))

    return {**plain, "parameter": read_parameter}
