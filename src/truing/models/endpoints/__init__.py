"""Models behind an OpenAI-compatible chat endpoint. Imports no torch."""
