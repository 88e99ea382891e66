"""compare, audit and locate on real models. These need transformers, and download their weights."""
