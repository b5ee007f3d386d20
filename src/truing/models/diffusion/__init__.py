"""Masked diffusion language models as subjects."""
