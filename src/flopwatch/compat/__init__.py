"""Drop-in replacements for other profilers: change one import, and keep the rest of your code."""
