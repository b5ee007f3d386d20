"""Knowledge Externalization (Li et al., ICLR 2026): facts leave the model's reach, and a file brings them back."""
