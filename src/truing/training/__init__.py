"""The one training loop, to which a method gives its objective."""
