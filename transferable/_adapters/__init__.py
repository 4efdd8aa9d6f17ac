"""One adapter for each library. They import public names only."""
