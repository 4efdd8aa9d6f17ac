"""One module for each library. Each imports public names only, as an outsider would."""
