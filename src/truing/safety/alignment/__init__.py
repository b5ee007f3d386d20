"""The `align` repair: tuning a policy into a model."""
