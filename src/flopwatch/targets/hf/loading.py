"""Reads an `hf:` target's config, and imports only the library that it belongs to."""

from __future__ import annotations

import os

from flopwatch.targets.building import import_extra
from flopwatch.targets.hf import config_file
from flopwatch.targets.target import Request, Target


def load(source: str, request: Request) -> Target:
    if not os.path.exists(os.path.expanduser(source)):
        import_extra("huggingface_hub", "hf")
    path = config_file.locate(source)
    fields = config_file.read(path, f"hf:{source}")
    # Some pipelines have a config.json beside their index.
    may_be_pipeline = "model_type" not in fields and path.name == config_file.CONFIG and not source.endswith(".json")
    if may_be_pipeline and (index := config_file.beside(source, config_file.INDEX)):
        path, fields = index, config_file.read(index, f"hf:{source}")
    if not config_file.is_diffusers(fields):
        from flopwatch.targets.hf.model import load as load_transformers

        return load_transformers(source, fields, request)
    from flopwatch.targets.hf.diffusion import models, pipelines

    is_pipeline = path.name == config_file.INDEX or str(fields["_class_name"]).endswith("Pipeline")
    return (pipelines.load if is_pipeline else models.load)(source, fields, request)
