"""The client for OpenAI-compatible chat endpoints. Imports no torch."""
