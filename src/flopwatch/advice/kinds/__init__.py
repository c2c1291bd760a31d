"""One file for each kind of advice. Its function takes a `Step` and yields `Finding`s."""
