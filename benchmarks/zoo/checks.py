"""The zoo, and what each of its models must pass."""

import torch

import flopwatch as fw
from benchmarks.zoo.diffusers_models import DIFFUSERS
from benchmarks.zoo.transformers_models import TRANSFORMERS
from benchmarks.zoo.vision_models import TIMM, TORCHVISION

ZOO = {"torchvision": TORCHVISION, "timm": TIMM, "transformers": TRANSFORMERS, "diffusers": DIFFUSERS}


def check(library, name):
    """Raises unless inference and a training step are both counted completely. Returns their MACs, as a line."""
    torch.manual_seed(0)
    model, inputs = ZOO[library][name]()
    inference = fw.count(model.eval(), inputs, strict=True)
    training = fw.count(model.train(), inputs, backward=True, strict=True)
    backward = training.phase("backward")
    if not (inference.macs and backward.macs):
        raise AssertionError(f"Counted {inference.macs} MACs in inference and {backward.macs} MACs in backward.")
    return f"{inference.macs:>15,} MACs in inference {training.macs:>15,} MACs in training"
