"""Settings. Imports no torch."""
