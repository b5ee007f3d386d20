"""Running a model with transformers, in this process. Only this backend offers weights and gradients."""
