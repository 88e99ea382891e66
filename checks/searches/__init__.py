"""`digits`: the search for the input at which a function has the fewest right digits."""
