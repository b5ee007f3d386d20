"""Full-graph or mini-batch training of graph neural networks."""
