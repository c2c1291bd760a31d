"""The only package that touches PyTorch's private names. When a release moves one, the repair is here."""
