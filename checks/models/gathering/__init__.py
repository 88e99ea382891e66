"""Lays out what a candidate has computed in pieces, or on several ranks, as the reference has it."""
