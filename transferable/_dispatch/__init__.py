"""From a class to what to do with it: registration, precedence and the per-type caches."""
