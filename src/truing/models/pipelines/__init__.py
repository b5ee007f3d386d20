"""Text-to-image pipelines as subjects."""
