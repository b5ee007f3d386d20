"""The `async-sampler` repair."""
