"""Judging large arrays where they are."""
