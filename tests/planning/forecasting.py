"""What the tests of forecasts share."""

import json

import pytest

from flopwatch.planning.forecasts import recording
from flopwatch.planning.forecasts.plan import plan


def forecast_of(target, **options):
    """Of one layout, run eagerly. Every axis has one rank unless it is given."""
    layout = {"gpus": 1, "tp": 1, "pp": 1, "vpp": 1, "cp": 1, "ep": 1, "micro_batch": 1, "checkpointing": "none"}
    (found,) = plan(target, hardware="h100-sxm", **{"framework": "transformers"} | layout | options)
    return found


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    """Gives a config the name of a target, and the same config the same name."""
    names = {}

    def target_of(config):
        if (text := json.dumps(config)) not in names:
            folder = tmp_path_factory.mktemp("model")
            (folder / "config.json").write_text(text)
            names[text] = f"hf:{folder}"
        return names[text]

    return target_of


@pytest.fixture(scope="module")
def recorded_once():
    """Recording takes most of a test's time."""
    works, record = {}, recording.record

    def remembering(*args, **options):
        if (key := repr((args, options))) not in works:
            works[key] = record(*args, **options)
        return works[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording, "record", remembering)
        yield
