"""Classifiers as subjects: the text and image classes of transformers, and any module that gives logits."""
