"""Loading, scoring and generating with language models, and grading their replies."""
