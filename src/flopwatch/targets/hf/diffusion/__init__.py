"""The `hf:` targets that belong to diffusers: one model, or a whole pipeline."""
