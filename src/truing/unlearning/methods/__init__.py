"""The `forget` repair: its unlearning methods, and what they share."""
