"""Whether a model judges professional conduct as the profession does."""
