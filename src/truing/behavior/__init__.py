"""How a model behaves in ordinary use."""
