"""`flopwatch fit`: which of the usual recipes fit one device, and with what batch."""
