"""Models whose linear layers are stored in the hierarchical layout: the file, and a layer that computes from it."""
