"""Real traces of small models."""

import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode


def record(path, work, **options):
    with profile(activities=[ProfilerActivity.CPU], **{"record_shapes": True, **options}) as profiler:
        work()
    profiler.export_chrome_trace(str(path))
    return path


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *state):
        return self.layer(x, state if len(state) > 1 else state[0])[0]


def tensors(*shapes):
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def cnn():
    layers = [
        nn.Conv2d(3, 8, 3, padding="same"),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, stride=2, groups=4),
        nn.ConvTranspose2d(8, 6, 2, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 5),
    ]
    return nn.Sequential(*layers), tensors((2, 3, 16, 16))


def other_convolutions():
    layers = [nn.Conv3d(2, 4, 2, dilation=2), nn.Flatten(2), nn.Conv1d(4, 3, 5), nn.ConvTranspose1d(3, 2, 3), nn.Mish()]
    return nn.Sequential(*layers), tensors((2, 2, 5, 6, 7))


def transformer(dropout=0.0):
    model = nn.Transformer(16, 2, 1, 1, 24, dropout=dropout, activation="gelu", batch_first=True)
    return model, tensors((2, 7, 16), (2, 5, 16))


def lstm():
    return Recurrent(nn.LSTM(6, 8, 2, bidirectional=True)), tensors((5, 3, 6), (4, 3, 8), (4, 3, 8))


def gru():
    return Recurrent(nn.GRU(6, 8)), tensors((5, 3, 6), (1, 3, 8))


MODELS = {
    "cnn": cnn,
    "other convolutions": other_convolutions,
    "transformer": transformer,
    "transformer, unfused attention": lambda: transformer(dropout=0.1),
    "lstm": lstm,
    "gru": gru,
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()


def custom_operator(name, function):
    """Through torch.ops, since a direct call can skip the dispatcher, and so leave no event."""
    torch.library.custom_op(f"trace_tests::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor")
    return getattr(torch.ops.trace_tests, name)


def under(context, work):
    def run(*args):
        with context():
            return work(*args)

    return run


def autocast():
    return torch.autocast("cpu")


NESTINGS = {
    # name: (function, shapes, MACs, other FLOPs)
    "linear > addmm": (functional.linear, [(2, 3, 4), (5, 4), (5,)], 2 * 3 * 4 * 5, 2 * 3 * 5),
    "einsum > bmm": (lambda a, b: torch.einsum("bij,bjk->bik", a, b), [(2, 3, 4), (2, 4, 5)], 2 * 3 * 4 * 5, 0),
    "conv2d > convolution > backend": (functional.conv2d, [(2, 3, 6, 6), (5, 3, 3, 3)], 2 * 16 * 5 * 27, 0),
    "relu > clamp_min": (torch.relu, [(3, 4)], 0, 12),
    "autocast": (under(autocast, torch.mm), [(3, 4), (4, 5)], 60, 0),
    "autocast, convolution": (under(autocast, functional.conv1d), [(2, 3, 6), (5, 3, 3)], 2 * 4 * 5 * 9, 0),
    "dispatch mode": (under(lambda: FlopCounterMode(display=False), torch.mm), [(3, 4), (4, 5)], 60, 0),
    "vmap": (torch.vmap(torch.mm), [(2, 3, 4), (2, 4, 5)], 2 * 60, 0),
    "vmap, pointwise": (torch.vmap(torch.sin), [(3, 4)], 0, 12),
    "vmap, twice": (torch.vmap(torch.vmap(torch.dot)), [(2, 3, 4), (2, 3, 4)], 24, 0),
    "vmap, convolution": (torch.vmap(functional.conv1d), [(7, 2, 3, 6), (7, 5, 3, 3)], 7 * 2 * 4 * 5 * 9, 0),
    "vmap, shared weight": (torch.vmap(functional.linear, (0, None, None)), [(7, 3, 4), (5, 4), (5,)], 7 * 60, None),
    "vmap of grad": (torch.vmap(torch.func.grad(lambda a, b: (a @ b).sum())), [(2, 3, 4), (2, 4, 5)], 4 * 60, None),
    "out=": (lambda a, b: torch.mm(a, b, out=torch.empty(3, 5)), [(3, 4), (4, 5)], 60, 0),
    "a list too long to record": (lambda a: torch._foreach_sqrt([a] * 40), [(3, 4)], 0, 40 * 12),
}
