"""Finding and dropping the fine-tuning rows that would erode safety alignment (GradShield)."""
