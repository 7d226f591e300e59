"""ChainerMN, PyTorch, Lightning and Hugging Face, and the examples that use them."""
