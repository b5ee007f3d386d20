"""What finds the best policy for a weighted sum of the rewards."""
