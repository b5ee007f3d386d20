"""Scoring on a server that speaks vLLM's protocol: /tokenize, /detokenize, and `prompt_logprobs` in completions."""
