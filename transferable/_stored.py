"""The modules that stored pickles name, and that have since gone.

Pickle imports a name's package before its module, so the finder is in place by the time it looks.
"""

import sys
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

# Where each private name that a release stored lives now. A public name needs no entry.
_MOVED = {
    "Attr": ".forms:Attr",
    "Gathered": ":Rows",
    "SizeError": "._tree.drop_in:SizeError",
    "batch_class": "._adapters.pyg:batch_class",
    "mapping_proxy_type": "._types.mappings:mapping_proxy_type",
}


class _OldModules:
    """A finder and loader. It comes last, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("transferable._"):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = find_stored_name


def find_stored_name(name: str) -> object:
    """What a pickle means by `name`, whichever of our modules it looks in."""
    if name not in _MOVED and name not in sys.modules["transferable"].__all__:
        raise AttributeError(name)
    return resolve_name(f"transferable{_MOVED.get(name, f':{name}')}")


def keep_old_names() -> None:
    sys.meta_path.append(_OldModules())
    # In 0.2, `_ops` was a package. Python looks for submodules only of a module with a path.
    sys.modules["transferable._ops"].__path__ = []
