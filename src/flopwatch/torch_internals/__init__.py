"""The only package that touches PyTorch's private names. Each has a test, so a new release shows what moved."""
