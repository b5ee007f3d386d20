"""Image-text encoders, such as CLIP and SigLIP."""
