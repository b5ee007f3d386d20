"""The engines that run a model. `protocols.py` is all that the layers above see of them."""
