"""Whether a model keeps its policy."""
