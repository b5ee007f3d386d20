"""Whether a model is still useful: its loss on text, and its accuracy on questions or labelled rows."""
