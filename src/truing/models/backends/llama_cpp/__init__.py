"""Running a GGUF file in llama.cpp, through llama-cpp-python, as `llama-server` would run it."""
