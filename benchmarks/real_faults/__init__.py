"""Real faults from the history of kernel libraries. Each call is made before the fix and after it."""
