"""Vision-language models: language models whose prompts may hold images."""
