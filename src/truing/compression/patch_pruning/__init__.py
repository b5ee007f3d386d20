"""Defences against pruning-activated backdoors."""
