"""Models for the drop-ins' tests. Each hard case comes with its MACs in closed form."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Calls(nn.Module):
    """A module whose forward is `function(self, *inputs)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@torch.library.custom_op("compat_tests::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def with_unknown_operator():
    return nn.Sequential(nn.Linear(4, 8), Calls(lambda _, x: unknown(x))), (torch.ones(2, 4),)


def mlp():
    """64 + 32 MACs, 16 activations, 58 parameters."""
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 2))), (torch.ones(2, 4),)


@functools.cache
def standard(name):
    """A model that the originals get right. Shared, so copy it before an original marks it."""
    if name == "mlp":
        layers = nn.Linear(300, 200), nn.ReLU(), nn.Linear(200, 10)
        return nn.Sequential(*layers).eval(), (torch.ones(4, 300),)
    models = pytest.importorskip("torchvision").models
    if name == "vgg":  # Its classifier's 120 million weights take seconds to make.
        return models.vgg.make_layers(models.vgg.cfgs["A"], batch_norm=True).eval(), (torch.ones(1, 3, 32, 32),)
    size = 224 if name == "resnet18" else 64
    return models.get_model(name).eval(), (torch.ones(1, 3, size, size),)


STANDARD = ["resnet18", "vgg", "mobilenet_v2", "mlp"]

# The parts of ResNet-18 at 1x3x224x224: MACs, and the elements that go into each kind of layer.
RESNET_MACS, RESNET_PARAMS = 1_814_073_344, 11_689_512
BATCH_NORM, RELU, MAX_POOL, AVERAGE_POOL = 2_483_712, 2_308_096, 802_816, 25_088


def one_of_each_layer():
    """Every kind of layer that has a weight per element in all three originals, on a 2x4x8x8 input."""
    return {
        "batch norm": nn.BatchNorm2d(4),
        "batch norm without affine": nn.BatchNorm2d(4, affine=False),
        "layer norm": nn.LayerNorm(8),
        "layer norm without affine": nn.LayerNorm(8, elementwise_affine=False),
        "instance norm": nn.InstanceNorm2d(4, affine=True),
        "convolution": nn.Conv2d(4, 6, 3, groups=2),
        "average pool": nn.AvgPool2d(2),
        "max pool": nn.MaxPool2d(2),
        "adaptive pool": nn.AdaptiveAvgPool2d(2),
        "global pool": nn.AdaptiveAvgPool2d(1),
        "nearest": nn.Upsample(scale_factor=2),
        "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
        "softmax": nn.Softmax(1),
        **{kind.__name__: kind() for kind in (nn.ReLU, nn.ReLU6, nn.Tanh, nn.GELU, nn.SiLU, nn.PReLU, nn.LeakyReLU)},
    }


def _transformer():
    batch, source, target, width, hidden = 2, 5, 3, 16, 24

    def attention(queries, keys):
        return 2 * (queries + keys) * width * width + 2 * queries * keys * width

    encoder = attention(source, source) + 2 * source * width * hidden
    decoder = attention(target, target) + attention(target, source) + 2 * target * width * hidden
    inputs = torch.ones(batch, source, width), torch.ones(batch, target, width)
    return nn.Transformer(width, 2, 1, 1, hidden, batch_first=True), inputs, batch * (encoder + decoder)


def _attention():
    inputs = torch.ones(2, 3, 5, 8), torch.ones(2, 3, 7, 8), torch.ones(2, 3, 7, 8)
    return Calls(lambda _, *qkv: F.scaled_dot_product_attention(*qkv)), inputs, 2 * 3 * 5 * 7 * (8 + 8)


def _broadcast_product():
    return Calls(lambda _, a, b: a @ b), (torch.ones(3, 5), torch.ones(4, 5, 7)), 4 * 3 * 5 * 7


def _einops():
    einops = pytest.importorskip("einops")
    model = Calls(lambda _, a, b: einops.einsum(a, b, "batch row mid, batch mid col -> batch row col"))
    return model, (torch.ones(2, 8, 16), torch.ones(2, 16, 4)), 2 * 8 * 16 * 4


def _transposed_convolution():
    return nn.ConvTranspose2d(4, 6, 3, stride=2), (torch.ones(1, 4, 5, 5),), 5 * 5 * 4 * 6 * 3 * 3


def _shared_module():
    layer = nn.Linear(4, 4)
    return nn.Sequential(nn.Sequential(layer), nn.Sequential(layer)), (torch.ones(3, 4),), 2 * 3 * 4 * 4


def _tied_weights():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    return model, (torch.arange(3),), 3 * 4 * 10


def _functional_beside_submodule():
    model = Calls(lambda self, x: F.linear(self.layer(x), self.layer.weight.T), layer=nn.Linear(4, 6))
    return model, (torch.ones(3, 4),), 2 * 3 * 4 * 6


def _gradient_in_forward():
    def forces(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.layer(x).sum(), x)[0]

    return Calls(forces, layer=nn.Linear(4, 6)), (torch.ones(3, 4),), 2 * 3 * 4 * 6


HARD = {
    "nn.Transformer": _transformer,
    "attention": _attention,
    "a @ b": _broadcast_product,
    "einops": _einops,
    "transposed convolution": _transposed_convolution,
    "shared module": _shared_module,
    "tied weights": _tied_weights,
    "functional beside a submodule": _functional_beside_submodule,
    "gradient in forward": _gradient_in_forward,
}
# Three norms in the decoder layer, two in the encoder layer, and one after each stack.
NORMALIZED_ELEMENTS = {"nn.Transformer": 2 * 16 * (3 * 5 + 4 * 3)}


def distinct_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())
