"""Error consistency and shape bias of image models (model-vs-human), and low-pass filters that raise them."""
