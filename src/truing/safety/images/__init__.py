"""A policy on images, and GuardAlign."""
