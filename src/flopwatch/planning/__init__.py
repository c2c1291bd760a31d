"""What a model will cost before there is a machine for it: the Python side of `flopwatch count`.

`flopwatch` exports the public names. Importing this package does not import torch.
"""
