"""The `smote-leakage` check: whether the real rows behind an oversampled table can be picked out or rebuilt."""
