"""Value alignment: whether a model assesses professional conduct as the profession does."""
