"""Held-out accuracy in bfloat16 beside float32, on SmolLM2 and short exchanges from nine real sources.

python -m benchmarks.local_precision --out DIRECTORY [--per-source 12] [--questions 24]
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import spurious as sp
from benchmarks.corpus import NINE
from benchmarks.local_models import SMOLLM
from benchmarks.paper_sources import load_short_exchanges
from spurious.models.local import onednn
from spurious.models.local.model import LocalModel
from spurious.models.request import ModelRequest


def multiply_in_float32(layer, inputs):
    """The arithmetic of bfloat16 hardware, which accumulates in float32, at a usable speed on any x86 processor."""
    return onednn.apply_linear(inputs.float(), layer.weight.float()).to(inputs.dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--per-source", type=int, default=12)
    parser.add_argument("--questions", type=int, default=24)
    options = parser.parse_args()
    sources = load_short_exchanges(NINE, slice(options.per_source))
    for dtype in ("bfloat16", "float32"):
        model = LocalModel(ModelRequest(f"hf/{SMOLLM}", dtype=dtype))
        if dtype == "bfloat16" and onednn.is_applicable(model.network.device, torch.float32):
            for layer in model.network.get_decoder().modules():
                if type(layer) is torch.nn.Linear:
                    layer.forward = partial(multiply_in_float32, layer)
        result = sp.screen(model, sources, questions=options.questions, full=True, out=options.out / dtype).result
        metrics = result.cross_validated
        print(
            f"{dtype}: accuracy {metrics.accuracy:.3f} ({metrics.low:.3f} to {metrics.high:.3f}), AUC {metrics.auc:.3f}"
        )
        print(f"  {model.describe_fallback() or 'fast path'}", flush=True)


if __name__ == "__main__":
    main()
