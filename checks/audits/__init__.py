"""One real run of a model, in which each op and each hand-written derivative is judged by itself."""
