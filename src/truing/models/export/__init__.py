"""Exporting a language model as a GGUF file or a compressed-tensors folder, with other libraries' converters."""
