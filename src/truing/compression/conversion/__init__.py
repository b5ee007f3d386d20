"""The `conversion` check: a shipped file's template, tokenizer, settings and tensors against its original's."""
