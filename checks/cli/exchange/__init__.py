"""Cases for programs in other languages, and verdicts on what they computed."""
