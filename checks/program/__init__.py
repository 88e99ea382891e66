"""A function as a recorded program, in terms that are the same for every framework."""
