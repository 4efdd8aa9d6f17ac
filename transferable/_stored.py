"""Letting old pickles load, although they name private modules that have since gone.

A pickle names each class by its module, such as `transferable._old.Attr`. An import hook makes up
any private module that does not exist, and that module finds the name where it lives now. Pickle
imports the package before the module, so the hook is in place by then.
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
    """The import hook. It is last in `sys.meta_path`, so it never hides a module that exists."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("transferable._"):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = find_stored_name


def find_stored_name(name: str) -> object:
    """What a pickle means by `name`, whichever of our modules the pickle says it is in."""
    if name not in _MOVED and name not in sys.modules["transferable"].__all__:
        raise AttributeError(name)
    return resolve_name(f"transferable{_MOVED.get(name, f':{name}')}")


def keep_old_names() -> None:
    """Install the import hook."""
    sys.meta_path.append(_OldModules())
    # In 0.2, `_ops` was a package. Python looks for submodules only of a module with a path.
    sys.modules["transferable._ops"].__path__ = []
