"""Text-to-image alignment (CLIP score, missing objects), and asynchronous denoising."""
