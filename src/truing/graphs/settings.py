"""Settings, without torch."""
