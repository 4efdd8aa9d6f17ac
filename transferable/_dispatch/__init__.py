"""From what was registered to a plan for each class."""
