"""The `recall` check on language models and stored logs. `dispatch.py` passes classifiers to their own package."""
