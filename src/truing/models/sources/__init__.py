"""Finding a model's files on disk or on the hub, without loading them."""
