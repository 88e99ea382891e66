"""The plugin's name, for `-p` and `pytest_plugins` where it is not loaded from an install."""

pytest_plugins = ["pytest_refops"]
