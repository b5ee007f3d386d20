"""Preference following, and personalized alignment (CDRA)."""
