"""Whether images show what their prompts name, and asynchronous denoising."""
