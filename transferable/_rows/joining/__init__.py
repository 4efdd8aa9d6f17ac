"""Making one tensor from several values: their dtypes, their shapes and their padding."""
