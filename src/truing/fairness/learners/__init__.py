"""RL algorithms that find the best policy for a weighted sum of the rewards."""
