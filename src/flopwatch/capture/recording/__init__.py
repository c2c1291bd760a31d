"""The dispatch mode, and the calls and facts that it keeps."""
