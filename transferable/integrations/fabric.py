"""Any walkable batch under Lightning Fabric: import ``Fabric`` from here."""

from transferable.integrations._fabric import Fabric

__all__ = ["Fabric"]
