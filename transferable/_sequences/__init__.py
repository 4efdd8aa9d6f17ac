"""`partition`, `trim` and `unpad`: grouping sequences, and taking their padding off."""
