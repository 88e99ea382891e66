"""A Report, and its forms as text, files and pages."""
