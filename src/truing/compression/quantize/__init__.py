"""The `quantize` repair: a search for the smallest GGUF file that passes the user's checks."""
