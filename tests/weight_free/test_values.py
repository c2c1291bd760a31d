"""What a session knows of values, what it assumes, and what it refuses."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.weight_free.run import WeightFree
from tests.capture.closed_forms import Fn

IDS = torch.tensor([[4, 0, 2], [1, 1, 3]])


def written_through_a_view(ids):
    table = torch.zeros(2, 3, dtype=torch.long, device=ids.device)
    before = table + 1
    table[1].add_(ids[0])
    table[0, 1:] = 7
    return torch.stack([before, table])


def written_by_out(ids):
    return torch.add(ids, 1, out=torch.empty(0, dtype=torch.long, device=ids.device))


def a_long_chain(ids):
    for _ in range(1500):
        ids = ids + 1
    return ids


PROGRAMS = {
    "arithmetic": lambda ids: (ids * 2.5).cumsum(1).flip(0).t(),
    "literals": lambda ids: ids + torch.tensor([1, 2, 3], device=ids.device) * ids.new_tensor([[2], [3]]),
    "a literal of tensors": lambda ids: torch.tensor([ids[0, 0], ids.max()], device=ids.device),
    "nonzero": lambda ids: (ids > 1).nonzero(),
    "boolean index": lambda ids: ids[ids > 1],
    "masked_select": lambda ids: ids.masked_select(ids[0] > 0),
    "unique": lambda ids: torch.cat(ids.unique(return_counts=True)),
    "repeat_interleave": lambda ids: ids[0].repeat_interleave(ids[1]),
    "bincount": lambda ids: ids.flatten().bincount(),
    "one_hot": lambda ids: nn.functional.one_hot(ids),
    "a true topk": lambda ids: ids.float().topk(2).indices,
    "tensor_split": lambda ids: ids.flatten().tensor_split(ids[1].cpu())[2],
    "numpy": lambda ids: torch.as_tensor(ids.cpu().numpy() * 2, device=ids.device),
    "formatted": lambda ids: ids + int(f"{ids.max():d}"),
    "deep copy": lambda ids: ids + copy.deepcopy(torch.tensor([1, 2, 3])),
    "written through a view": written_through_a_view,
    "written by out": written_by_out,
    "a long chain": a_long_chain,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_known_values_are_those_of_a_real_run(name):
    if name == "numpy":
        pytest.importorskip("numpy")
    with WeightFree() as session:
        result = PROGRAMS[name](session.adopt(IDS))
        assert result.is_meta
        values = result.tolist()

    assert values == PROGRAMS[name](IDS).tolist()


def test_writing_unknown_values_ends_knowledge_and_overwriting_brings_it_back():
    layer = nn.Linear(1, 1)
    with WeightFree(layer), torch.no_grad():
        table = torch.zeros(4)
        table[0] = layer.bias[0]
        with pytest.raises(fw.InputError):
            table.tolist()
        assert torch.ones_like(table).sum().item() == 4
        assert table.fill_(2).tolist() == [2] * 4


def test_scalar_types_are_part_of_the_memo():
    with WeightFree():
        flags = torch.ones(2, dtype=torch.bool)
        dtypes = [(flags + one).dtype for one in (True, 1, 1.0)]

    assert dtypes == [torch.bool, torch.int64, torch.float32]


@pytest.mark.parametrize(
    "choose",
    [
        lambda scores: scores.topk(2).indices,
        lambda scores: scores.argmax(-1),
        lambda scores: scores.max(1).indices,
        lambda scores: scores.argsort(-1)[:, :3],
        lambda scores: scores.softmax(-1).multinomial(1),
        lambda scores: torch.distributions.Categorical(logits=scores).sample(),
        lambda scores: scores.t().topk(2, dim=0).indices.t(),
    ],
)
def test_choices_are_balanced_and_distinct_within_a_row(choose):
    router = nn.Linear(3, 4)
    with WeightFree(router):
        chosen = choose(router(torch.ones(8, 3))).reshape(8, -1).tolist()

    assert all(len(set(row)) == len(row) for row in chosen)
    assert torch.tensor(chosen).flatten().bincount().tolist() == [2 * len(chosen[0])] * 4


def test_an_assumption_is_stated_only_if_it_was_used():
    unused = Fn(lambda m, x: m.fc(x).argmax(-1), fc=nn.Linear(3, 4))
    used = Fn(lambda m, x: m.fc(x).argmax(-1).tolist(), fc=nn.Linear(3, 4))

    assert fw.count(unused, torch.ones(2, 3), weight_free=True).run.notes == ()
    assert "balanced" in fw.count(used, torch.ones(2, 3), weight_free=True).run.notes[0]


def test_checks_for_nan_pass_and_are_stated():
    def checked(module, x):
        hidden = module.fc(x)
        assert hidden.isfinite().all() and not hidden.isnan().any() and not hidden.isinf().any()

    report = fw.count(Fn(checked, fc=nn.Linear(3, 4)), torch.ones(2, 3), weight_free=True)

    assert "finite" in report.run.notes[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda hidden: bool(hidden.sum() > 0),
        lambda hidden: hidden.cpu().tolist(),
        lambda hidden: hidden[hidden > 0],
        lambda hidden: hidden.nonzero(),
        lambda hidden: torch.equal(hidden, hidden + 1),
    ],
)
def test_an_unknown_value_names_the_module_and_the_line(read):
    model = nn.Sequential(nn.Identity(), Fn(lambda m, x: read(m.fc(x)), fc=nn.Linear(3, 4)))

    with pytest.raises(fw.InputError) as caught:
        fw.count(model, torch.ones(2, 3), weight_free=True)

    assert f"'1' (Fn) at {__file__}:{read.__code__.co_firstlineno} " in str(caught.value)
    assert "real run" in str(caught.value)


def test_known_ids_outside_an_embedding_fail_as_in_a_real_run():
    assert fw.count(nn.Embedding(5, 2), IDS, weight_free=True).params == 10
    with pytest.raises(IndexError, match="4 rows was given 4"):
        fw.count(nn.Embedding(4, 2), IDS, weight_free=True)


@pytest.mark.filterwarnings("ignore:CUDA is not available", "ignore:User provided device_type")
def test_autocast_for_cuda_without_hardware_is_warned_about():
    def run(module, x):
        with torch.autocast("cuda", enabled=module.casts):
            return module.fc(x)

    plain = fw.count(Fn(run, fc=nn.Linear(3, 4), casts=False), torch.ones(2, 3), weight_free=True)
    with pytest.warns(UserWarning, match="--hardware") as caught:
        cast = fw.count(Fn(run, fc=nn.Linear(3, 4), casts=True), torch.ones(2, 3), weight_free=True)

    assert (plain.run.notes, cast.run.notes) == ((), (str(caught[-1].message),))
    assert caught[-1].filename == __file__


def test_sparse_gradients_are_said_to_be_left_out():
    report = fw.count(nn.Embedding(5, 2, sparse=True), IDS, optimizer="sgd", weight_free=True)

    assert "Sparse" in report.run.notes[0]


def test_views_of_one_meta_input_are_all_taken_as_ones():
    ids = torch.empty(2, 4, dtype=torch.long, device="meta")
    with WeightFree() as session:
        values = [view.tolist() for view in session.adopt([ids[:, :-1], ids[:, 1:]])]

    assert values == [[[1] * 3] * 2] * 2


def test_a_long_run_shows_progress_on_a_terminal(capsys, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("flopwatch.progress.time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    fw.count(a_long_chain, IDS, weight_free=True)

    assert "operators: 1,000" in capsys.readouterr().err


def test_a_wrong_shape_stays_the_models_own_error():
    with pytest.raises(RuntimeError) as caught:
        fw.count(nn.Linear(3, 4), torch.ones(2, 5), weight_free=True)

    assert not isinstance(caught.value, fw.FlopwatchError)


def test_lengths_on_the_meta_device_are_not_made_up():
    model = Fn(lambda m, x, length: m.fc(x[: int(length)]), fc=nn.Linear(3, 4))

    assert fw.count(model, (torch.ones(9, 3), torch.tensor([5])), weight_free=True).macs == 5 * 3 * 4
    with pytest.raises(fw.InputError, match="on the meta device"):
        fw.count(model, (torch.ones(9, 3), torch.tensor([5], device="meta")), weight_free=True)


def test_attention_is_fused_also_in_inference_mode():
    query = torch.empty(1, 2, 256, 4, device="meta")
    attend = nn.functional.scaled_dot_product_attention

    for function in (attend, torch.inference_mode()(attend)):
        report = fw.count(function, (query, query, query), weight_free=True, memory=True)

        assert report.macs == 2 * 2 * 256 * 256 * 4
        assert report.peak_bytes < 2 * 256 * 256 * 4


def test_a_refusal_that_the_model_catches_is_noted():
    def forward(m, x):
        try:
            return int(m.fc(x).sum())
        except Exception:
            return 0

    report = fw.count(Fn(forward, fc=nn.Linear(3, 4)), torch.ones(2, 3), weight_free=True)

    assert "caught this error" in report.run.notes[0]
