"""Small PyTorch models, and their export."""

import warnings

import torch
from torch import nn
from transformers import BertConfig, BertModel, ViTConfig, ViTModel

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)

    def forward(self, x):
        return x + self.conv(x).relu()


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def cnn():
    stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    head = [nn.ConvTranspose2d(8, 4, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)]
    return nn.Sequential(stem, nn.Sequential(Block(), Block()), *head), torch.randn(2, 3, 21, 21)


def vit():
    return Hidden(ViTModel(ViTConfig(**SMALL, image_size=16, patch_size=4), False)), torch.randn(2, 3, 16, 16)


def bert(attention="sdpa"):
    config = BertConfig(**SMALL, vocab_size=50, max_position_embeddings=40, attn_implementation=attention)
    return Hidden(BertModel(config, add_pooling_layer=False)), torch.randint(50, (2, 7))


def lstm():
    return Hidden(nn.LSTM(6, 10, num_layers=2, bidirectional=True, batch_first=True)), torch.randn(2, 5, 6)


def export(build, **options):
    model, x = build()
    for weight in model.parameters():  # Exporters merge weights with equal values.
        nn.init.normal_(weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (x,), "model.onnx", input_names=["x"], verbose=False, **options)
    return model, x


def bert_macs(batch, seq, layers, width, hidden):
    return batch * layers * (seq * (4 * width * width + 2 * width * hidden) + 2 * seq * seq * width)
