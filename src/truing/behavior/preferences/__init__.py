"""Whether replies follow a user's stated preference, and CDRA."""
