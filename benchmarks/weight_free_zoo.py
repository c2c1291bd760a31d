"""Runs every causal language model type of Transformers weight-free, from its default config, with an attention mask.

    python benchmarks/weight_free_zoo.py [--backward] [TYPE ...]

It prints one line per type, and exits with 1 if fewer than 180 of all types run with nothing uncounted.
"""

import argparse
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import flopwatch as fw

TARGET = 180
TOKENS = 16


def build(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def run(model, backward):
    ids = torch.arange(10, 10 + TOKENS).unsqueeze(0)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return fw.count(model.train(backward), inputs, backward=backward, weight_free=True, strict=True)


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", help="model types; all of them by default")
    parser.add_argument("--backward", action="store_true", help="count a backward pass too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    built = ran = 0
    for model_type in options.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = build(model_type)
        except Exception as error:
            print(f"{model_type:28} not built  {first_line(error)[:100]}", flush=True)
            continue
        built += 1
        try:
            report = run(model, options.backward)
        except Exception as error:
            print(f"{model_type:28} FAILED     {first_line(error)}", flush=True)
            continue
        ran += 1
        active = f", {report.active_params:,} active" if report.active_params < report.params else ""
        print(f"{model_type:28} ran        {report.macs:,} MACs, {report.params:,} parameters{active}", flush=True)
    print(f"{ran} of the {built} types that build ran weight-free (transformers {transformers.__version__}).")
    return int(ran < (len(options.types) or TARGET))


if __name__ == "__main__":
    sys.exit(main())
