"""The names that stored pickles use for what has since moved.

Pickle imports a name's package before its module, so the finder is in place by the time it looks.
"""

import sys
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

# Format 1: each old module, and the new home of each name that was stored from it.
_MOVED = {
    "_paths": {"Attr": "_core.paths.Attr"},
    "_compat": {"SizeError": "_ops.drop_in.SizeError"},
    "_handlers": {},
    "_handlers.mappings": {"mapping_proxy_type": "_types.mappings.mapping_proxy_type"},
    "_handlers.pyg": {"batch_class": "_adapters.pyg.batch_class"},
    "_batching": {},
    "_batching.rows": {"Gathered": "_types.rows.Rows"},
}


class _OldModules:
    """A finder and loader. It comes last, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "transferable" or old not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, home in _MOVED[module.__name__.partition(".")[2]].items():
            setattr(module, name, resolve_name(f"transferable.{home}"))


def keep_old_names() -> None:
    sys.meta_path.append(_OldModules())
