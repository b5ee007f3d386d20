"""The `forget` repair: its methods, and what they share."""
