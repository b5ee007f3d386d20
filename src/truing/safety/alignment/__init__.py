"""The `align` repair: safety fine-tuning and adversarial training."""
