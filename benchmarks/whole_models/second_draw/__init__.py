"""A second set of planted faults and sound cases, written without sight of how `compare` works."""
