"""The `smote-leakage` check: reconstruction and membership inference attacks on oversampled tables."""
