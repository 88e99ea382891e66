"""Seeded inputs, from the declaration of an op or from example arguments."""
