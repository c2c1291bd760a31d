"""One table of several models, or of one model at several sizes. Only `counting.py` needs torch."""
