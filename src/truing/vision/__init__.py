"""How image models see and draw, and repairs that leave their weights alone."""
