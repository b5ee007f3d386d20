"""Whether a model settles on a later word before it writes the words that lead there."""
