"""Every loop over children. It knows no type and no operation."""
