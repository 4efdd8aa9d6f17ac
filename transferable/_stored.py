"""The names that stored pickles use for what has since moved.

Pickle imports a name's package before its module, so these are in place by the time it looks.
"""

import importlib
import sys
from types import ModuleType

# Format 1: each old module, and the new home of each name that was stored from it.
_MOVED = {
    "_paths": {"Attr": "_core.paths.Attr"},
    "_compat": {"SizeError": "_ops.drop_in.SizeError"},
    "_handlers": {},
    "_handlers.mappings": {"mapping_proxy_type": "_types.mappings.mapping_proxy_type"},
    "_handlers.pyg": {"batch_class": "_adapters.pyg.batch_class"},
    "_batching": {},
    "_batching.rows": {"Gathered": "_ops.rows.rows.Gathered"},
}


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> object:
        home = _MOVED[self.__name__.partition(".")[2]].get(name)
        if home is None:
            raise AttributeError(name)
        module, _, new_name = home.rpartition(".")
        return getattr(importlib.import_module(f"transferable.{module}"), new_name)


def keep_old_names() -> None:
    for old in _MOVED:
        sys.modules[f"transferable.{old}"] = _Forwarder(f"transferable.{old}")
