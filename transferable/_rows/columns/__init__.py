"""The kinds of column. Each says how its values are counted, cut, joined and written."""
