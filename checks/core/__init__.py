"""The plain types and words that every other part shares."""
