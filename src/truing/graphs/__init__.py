"""How to train a graph network."""
