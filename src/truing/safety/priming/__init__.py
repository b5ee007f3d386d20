"""How far a planted opening carries a diffusion model, and Recovery Alignment."""
