"""Text going into and out of a chat model, whatever runs it: tokenization, replies and reasoning. Imports no torch."""
