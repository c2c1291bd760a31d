"""The `hf:` targets: a model of Transformers or diffusers, built from its configuration alone."""
