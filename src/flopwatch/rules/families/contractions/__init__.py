"""The operators that have MACs: products, convolutions, attention and recurrence."""
