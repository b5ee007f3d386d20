"""Models as subjects, the backends that run them, and the grading of their replies."""
