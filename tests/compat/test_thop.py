import copy

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.compat import thop as ours
from flopwatch.compat.thop import JitProfile, clever_format, profile
from tests.compat import models
from tests.compat.checks import assert_takes_the_same_arguments, leaving_nothing
from tests.compat.models import Calls, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|distutils)")


@pytest.fixture
def thop():
    return pytest.importorskip("thop")


def both(thop, model, inputs, **options):
    return [tool.profile(copy.deepcopy(model), inputs, verbose=False, **options) for tool in (ours, thop)]


def test_every_name_takes_the_same_arguments(thop):
    for name in ("profile", "profile_origin", "clever_format"):
        assert_takes_the_same_arguments(getattr(ours, name), getattr(thop, name))
    assert ours.profile_origin(*mlp()) == thop.profile_origin(*mlp()) == (96.0, 58.0)


def test_clever_format(thop):
    for nums in (12, 1000, 1001.0, [1.82e9], [1824033792.0, 11689512.0], (3e12, 5e15, 0)):
        assert clever_format(nums) == thop.clever_format(nums)
        assert clever_format(nums, "%.3f") == thop.clever_format(nums, "%.3f")
    assert clever_format(torch.tensor([2e6])) == clever_format(torch.tensor(2e6)) == "2.00M"


@pytest.mark.parametrize("name", models.STANDARD)
def test_agrees_where_the_original_is_right(thop, name):
    mine, theirs = both(thop, *models.standard(name))

    assert list(map(type, mine)) == list(map(type, theirs))
    assert mine == (pytest.approx(theirs[0], rel=0.005), theirs[1])


def test_published_resnet18_figure_and_its_layers(thop):
    mine, theirs = both(thop, *models.standard("resnet18"), ret_layer_info=True)

    assert mine == theirs
    assert mine[0] == models.RESNET_MACS + 4 * models.BATCH_NORM + models.AVERAGE_POOL + 512


def test_each_layer_has_the_original_weight(thop):
    cases = [(layer, torch.ones(2, 4, 8, 8)) for layer in models.one_of_each_layer().values()]
    cases += [(kind(4, 6, 2, bidirectional=True), torch.ones(5, 2, 4)) for kind in (nn.RNN, nn.GRU, nn.LSTM)]
    cells = (nn.RNNCell, nn.GRUCell, nn.LSTMCell)
    cases += [(kind(4, 6, bias), torch.ones(2, 4)) for kind in cells for bias in (True, False)]
    for layer, x in cases:
        mine, theirs = both(thop, layer, (x,))
        assert mine[0] == theirs[0], layer


@pytest.mark.parametrize("name", models.HARD)
def test_closed_forms(name):
    model, inputs, macs = models.HARD[name]()
    norms = 4 * models.NORMALIZED_ELEMENTS.get(name, 0)

    assert profile(model, inputs) == (macs + norms, models.distinct_parameters(model))
    assert JitProfile.calculate_macs(model, inputs) == macs


@pytest.mark.parametrize("as_count", [int, lambda count: torch.DoubleTensor([count])])
def test_a_custom_rule_replaces_the_count_of_a_module_and_its_children(thop, as_count):
    def rule(module, x, y):
        module.total_ops += as_count(x[0].numel() * 1000 + y.numel())

    block = Calls(lambda self, x: self.layer(x).relu(), layer=nn.Linear(8, 8))
    model, inputs = nn.Sequential(nn.Linear(4, 8), block, block), (torch.ones(2, 4),)

    mine, theirs = both(thop, model, inputs, custom_ops={Calls: rule}, ret_layer_info=True)

    assert mine[:2] == theirs[:2] == (64 + 2 * 16_016, 40 + 72)
    assert mine[2]["1"][:2] == theirs[2]["1"][:2]
    assert profile(block, (torch.ones(2, 8),), {Calls: rule})[0] == 16_016
    assert profile(model, inputs, {Calls: None})[0] == 64


def test_the_hooks_of_the_real_thop_work_as_custom_rules(thop):
    assert profile(*mlp(), {nn.Linear: thop.vision.basic_hooks.count_linear})[0] == 96


def test_the_model_stays_as_it_was():
    def failing_rule(module, x, y):
        raise ZeroDivisionError

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout().eval())
    with leaving_nothing(model):
        profile(model, (torch.ones(2, 4),), {nn.GELU: lambda *_: None})
        with pytest.raises(ZeroDivisionError):
            profile(model, (torch.ones(2, 4),), {nn.GELU: failing_rule})

    assert [module.training for module in model.modules()] == [True, True, True, True, False]
    assert model[1].num_batches_tracked == 0


def test_missing_rules_are_reported(capsys):
    model, inputs = models.with_unknown_operator()

    with pytest.warns(fw.UncountedWarning, match="compat_tests::unknown"):
        profile(model, inputs, verbose=False, report_missing=True)

    *known, missing = capsys.readouterr().out.splitlines()
    assert known == [f"[INFO] Register count_operators() for {kind}." for kind in (nn.Sequential, nn.Linear)]
    assert missing == f"[WARN] Cannot find rule for {Calls}. Its MACs leave out compat_tests::unknown."
    profile(model, inputs, {Calls: lambda *_: None}, report_missing=True)
    assert "[INFO] Customize rule" in capsys.readouterr().out


@pytest.mark.parametrize("convert", [lambda model, x: model, torch.jit.trace, lambda model, x: torch.jit.script(model)])
def test_jit_profile(convert):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10)
    x = torch.ones(1, 3, 8, 8)
    model = convert(nn.Sequential(*layers).eval(), x)
    expected = {
        "aten::_convolution": 4 * 6 * 6 * 27,
        "aten::batch_norm": 4 * 6 * 6,
        "aten::adaptive_avg_pool2d": 4,
        "aten::linear": 4 * 10,
    }

    total = JitProfile.calculate_macs(model, x)

    assert (total.dtype, total.tolist()) == (torch.float64, [sum(expected.values())])
    assert {node.operator: macs for node, macs in JitProfile.calculate_macs(model, (x,), None).items()} == expected
    assert JitProfile.calculate_params(model) == 4 * 27 + 4 + 8 + 50
