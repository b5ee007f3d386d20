"""The `recall` check on language models."""
