"""Objects whose every attribute is a field: namespaces, and `register_attributes` classes."""

from types import SimpleNamespace
from typing import Any, TypeVar

from transferable._core import registry
from transferable._core.anatomy import Anatomy, Parts
from transferable._core.errors import RegistrationError
from transferable._core.register import check_class, register_collection
from transferable._types.container import Container
from transferable._types.layout import Layout
from transferable._types.mappings import Dict
from transferable._types.sequences import Deque, List, NamedTuple, Tuple

Named = TypeVar("Named", bound=type | str)


@register_collection(SimpleNamespace)
@register_collection("argparse.Namespace")
class Attributes(Anatomy):
    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.layout = Layout(cls)

    def parts(self, obj: Any) -> tuple[Parts, Any]:
        return self.layout.read(obj), None

    def assemble(self, parts: Parts, frame: Any) -> Any:
        return self.layout.write(self.layout.allocate(), parts)


def _by_attributes(cls: type) -> Anatomy:
    """The items of a built-in container are in no attribute, and must not be lost."""
    containers: dict[type, type[Container]] = {
        dict: Dict,
        list: List,
        Deque.builtin: Deque,
        tuple: NamedTuple if hasattr(cls, "_fields") else Tuple,
    }
    for builtin, container in containers.items():
        if issubclass(cls, builtin):
            return container(cls, attributes_are_fields=True)
    anatomy = Attributes(cls)
    if anatomy.layout.base not in (object, SimpleNamespace):
        raise RegistrationError(
            f"{cls.__qualname__} keeps its contents in C, where its attributes do not reach. "
            "Describe it with register_collection."
        )
    return anatomy


def register_attributes(cls: Named, *, replace: bool = False) -> Named:
    """Walk every instance attribute of `cls`. Returns `cls`, so it also decorates.

    Instances are rebuilt without running ``__init__``, and cached properties are dropped.
    """
    if isinstance(cls, type):
        _by_attributes(cls)  # So that a class that it cannot serve is refused now.
    operations = {"anatomy": _by_attributes}
    registry.add(check_class(cls), operations, owner="register_attributes", replace=replace)
    return cls
