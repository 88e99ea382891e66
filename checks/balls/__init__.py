"""Arrays in ball arithmetic, and the forms that steps take on them. Importing any module here imports python-flint."""
