import gc
import weakref

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.memory.curve import MAX_POINTS
from flopwatch.report.records import Memory

both_ways = pytest.mark.parametrize("weight_free", [False, True], ids=["real", "weight-free"])
FLOAT = 4


def two_layers():
    return nn.Sequential(nn.Linear(10, 20, bias=False), nn.Linear(20, 30, bias=False))


def split(memory: Memory):
    return memory.parameters, memory.gradients, memory.optimizer_state, memory.activations, memory.other


@both_ways
def test_a_forward_pass_peaks_when_two_activations_are_alive(weight_free):
    report = fw.count(two_layers(), torch.ones(100, 10), memory=True, weight_free=weight_free)

    assert split(report.memory) == (800 * FLOAT, 0, 0, 100 * (20 + 30) * FLOAT, 100 * 10 * FLOAT)
    assert report.memory.by_module == {"": 1000 * FLOAT, "0": (200 + 2000) * FLOAT, "1": (600 + 3000) * FLOAT}
    assert max(level for _, level in report.memory.curve) == report.peak_bytes


@both_ways
def test_a_training_step_is_measured_in_its_steady_state(weight_free):
    model = two_layers()
    model(torch.ones(1, 10)).sum().backward()  # These gradients are set aside, and are no part of the step.

    memory = fw.count(model, torch.ones(1, 10), optimizer="adamw", memory=True, weight_free=weight_free).memory

    assert split(memory)[:4] == (800 * FLOAT, 800 * FLOAT, (2 * 800 + 2) * FLOAT, 0)
    assert memory.curve[0] == ("forward", (3 * 800 + 2 + 10) * FLOAT)
    assert list(dict.fromkeys(phase for phase, _ in memory.curve)) == ["forward", "backward", "optimizer"]
    assert sum(memory.by_module.values()) == memory.peak_bytes


def test_saved_copies_of_buffers_are_left_out():
    report = fw.count(nn.BatchNorm1d(1000, affine=False).eval(), torch.ones(1, 1000), memory=True)

    assert report.peak_bytes == 4 * 1000 * FLOAT + 8


@both_ways
def test_views_and_tied_weights_count_once(weight_free):
    model = nn.Sequential(nn.Linear(10, 10, bias=False), nn.Flatten(0), nn.Linear(10, 10, bias=False))
    model[2].weight = model[0].weight

    assert fw.count(model, torch.ones(1, 10), memory=True, weight_free=weight_free).peak_bytes == 130 * FLOAT


def test_memory_is_not_measured_unless_asked_for():
    assert fw.count(two_layers(), torch.ones(1, 10)).peak_bytes is None


@pytest.mark.parametrize("names_the_model", [False, True])
def test_a_counter_finds_what_was_there_before_the_block(names_the_model):
    model, batch = two_layers(), torch.ones(1, 10)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with fw.Counter(model if names_the_model else None, memory=True) as counter:
        step()

    assert split(counter.report.memory)[:3] == (800 * FLOAT,) * 3
    assert counter.report.memory.by_module["1"] >= 3 * 600 * FLOAT


def test_a_long_run_keeps_its_peak_in_a_short_curve():
    with fw.Counter(memory=True) as counter:
        for turn in range(3 * MAX_POINTS):
            torch.empty(1000 if turn == 701 else 1)

    assert counter.report.peak_bytes == max(level for _, level in counter.report.memory.curve) == 1000 * FLOAT
    assert len(counter.report.memory.curve) <= MAX_POINTS + 1


def test_storage_that_is_resized_without_an_operator():
    with fw.Counter(memory=True) as counter:
        first = torch.empty(1000)
        first.untyped_storage().resize_(0)
        second = torch.empty(600)
        first.untyped_storage().resize_(500 * FLOAT)
        second.zero_()

    assert counter.report.peak_bytes == (600 + 500) * FLOAT


RESIZES = {
    "untyped storage": lambda tensor, size: tensor.untyped_storage().resize_(size),
    "typed storage": lambda tensor, size: tensor._typed_storage()._resize_(size // FLOAT),
    "operator": lambda tensor, size: torch.ops.inductor.resize_storage_bytes_(tensor, size),
}


@pytest.mark.parametrize("route", RESIZES)
def test_storages_that_start_empty_count_only_while_they_are_filled(route):
    tensors = [torch.empty(1000) for _ in range(5)]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)

    with fw.Counter(memory=True) as counter:
        for tensor in tensors:
            RESIZES[route](tensor, 1000 * FLOAT)
            tensor.zero_()
            RESIZES[route](tensor, 0)

    assert counter.report.peak_bytes == 1000 * FLOAT


@pytest.mark.parametrize("route", RESIZES)
def test_a_storage_that_is_only_emptied_was_there_before(route):
    old = torch.empty(1000)

    with fw.Counter(memory=True) as counter:
        RESIZES[route](old, 0)
        torch.empty(10)

    assert counter.report.peak_bytes == 1000 * FLOAT


def test_a_storage_that_no_operator_uses_while_it_is_large():
    with fw.Counter(memory=True) as counter:
        storage = torch.empty(10).untyped_storage()
        storage.resize_(1000)
        storage.resize_(0)

    assert counter.report.peak_bytes == 1000


def test_storage_that_an_extension_empties():
    kept = []

    with fw.Counter(memory=True) as counter:
        for _ in range(5):
            kept.append(torch.empty(1000))
            torch._C.StorageBase.resize_(kept[-1].untyped_storage(), 0)  # As from C++, past any patch.

    assert counter.report.peak_bytes == 1000 * FLOAT


def test_sparse_tensors_count_their_entries_and_indices():
    matrix = torch.eye(100).to_sparse()

    assert fw.count(torch.sparse.mm, (matrix, torch.ones(100, 1)), memory=True).memory.other == 100 * (2 * FLOAT + 16)


def test_no_tensor_is_kept_alive():
    gc.disable()
    try:
        with fw.Counter(memory=True):
            storage = weakref.ref(two_layers()(torch.ones(1, 10)).untyped_storage())
            assert storage() is None
    finally:
        gc.enable()


def test_a_named_optimizer_updates_the_weights_in_the_models_order():
    """AdamW still holds a temporary of one weight while it updates the next, so the order shows in the peak."""
    middle = nn.Sequential(nn.Linear(4, 4, bias=False))
    model, ids = nn.Sequential(nn.Embedding(1000, 4), middle, nn.Linear(4, 1000, bias=False)), torch.tensor([1])

    by_name = fw.count(model, ids, optimizer="adamw", memory=True).memory
    given = fw.count(model, ids, optimizer=torch.optim.AdamW(model.parameters()), memory=True).memory

    assert by_name.other == given.other < 3 * 1000 * 4 * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.LSTMCell, 4)])
def test_recurrent_weights_that_are_packed_in_half_precision(kind, gates):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(kind(8, 16)), dtype=torch.float16)

    report = fw.count(model, torch.ones((2, 8) if kind is nn.LSTMCell else (3, 2, 8)), memory=True)

    assert report.memory.parameters == gates * 16 * (2 * (8 + 16) + 2 * 4)  # Two biases stay in float32.
