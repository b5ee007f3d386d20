"""`drift` on a model that writes replies: its fidelity to the unchanged model, and what changed in them."""
