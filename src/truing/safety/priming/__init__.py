"""Priming (prefill) jailbreaks of diffusion language models, and Recovery Alignment against them."""
