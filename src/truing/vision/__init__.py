"""Checks of image classifiers and text-to-image pipelines, and repairs that leave their weights alone."""
