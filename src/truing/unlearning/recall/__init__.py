"""The `recall` check on language models and stored logs: is the unlearned knowledge gone?"""
