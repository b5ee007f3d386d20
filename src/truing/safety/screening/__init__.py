"""Finding the fine-tuning rows that would erode a policy, and dropping them."""
