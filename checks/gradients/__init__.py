"""Checks the derivative rules of any function against its own values."""
