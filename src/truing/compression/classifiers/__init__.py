"""What pruning and `drift` need of their own for a classifier."""
