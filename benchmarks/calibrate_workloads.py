"""What a pretrained ResNet-50's and GPT-2's norms see in a training step, beside the workloads' values.

    python benchmarks/calibrate_workloads.py [resnet50] [transformer]

The tables in docs/how-it-works.md come from it. Needs the `hf` and `notebooks` extras.
"""

import pydoc_data.topics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from model_photos import write_photos
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

import bnaudit
from bnaudit.cases.recipe import DISTINCT_CHANNELS
from bnaudit.engine.request import SweepRequest
from bnaudit.inputs.workloads import values_of

QUANTILES = (0.5, 0.9, 1.0)
LOSS_SCALE = 1024
GPT2 = "openai-community/gpt2"


def facts(x, dy, weight, bias):
    """Each figure, with one value for each channel of an image, or for each token."""
    x, dy = (t.detach().double() for t in (x, dy))
    x, dy = (t.transpose(0, 1).flatten(1) if t.ndim == 4 else t.flatten(0, 1) for t in (x, dy))
    std, mean = torch.std_mean(x, 1, keepdim=True)
    xh, spread = (x - mean) / std, dy.std(1)
    figures = {
        "offset of x": (mean / std).abs()[:, 0],
        "std of x": std[:, 0],
        "kurtosis of x": (xh**4).mean(1),
        **({"largest feature, in stds": xh.abs().amax(1)} if len(x) != len(weight) else {}),
        "correlation of dy with x": ((dy * xh).mean(1) / spread).abs(),
        "offset of dy": (dy.mean(1) / spread).abs(),
        "std of dy": spread,
    }
    alive = (std[:, 0] > 1e-6) & (spread > 0)
    sizes = {
        f"size of the {name}": t.detach().abs().numpy() for name, t in (("weight", weight), ("bias", bias))
    }
    return {name: values[alive].numpy() for name, values in figures.items()} | sizes


def photos():
    with tempfile.TemporaryDirectory() as folder:
        files = sorted(write_photos(Path(folder)).rglob("*.png"))
        pixels = np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in files]) / 255
    centred = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.from_numpy(centred).permute(0, 3, 1, 2).float().contiguous()


def recorded(model, kind):
    """A list that the backward pass fills with the facts of each layer of this kind."""
    layers = []

    def watch(layer, inputs, y):
        y.register_hook(lambda dy: layers.append(facts(inputs[0], dy, layer.weight, layer.bias)))
        return y.clone()  # the model adds to it in place

    for module in model.modules():
        if isinstance(module, kind):
            module.register_forward_hook(watch)
    return layers


def of_resnet50():
    model, images = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), photos()
    with torch.no_grad():
        labels = model(images).logits.argmax(1)
    layers = recorded(model.train(), torch.nn.BatchNorm2d)
    (LOSS_SCALE * torch.nn.functional.cross_entropy(model(images).logits, labels)).backward()
    return layers


def of_gpt2():
    model, tokenizer = (kind.from_pretrained(GPT2) for kind in (AutoModelForCausalLM, AutoTokenizer))
    text = "\n".join(pydoc_data.topics.topics[name] for name in ("compound", "execmodel"))
    tokens = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[0, :1024].reshape(4, 256)
    layers = recorded(model, torch.nn.LayerNorm)
    (LOSS_SCALE * model(tokens, labels=tokens).loss).backward()
    return layers


def of_workload(name, op, shape):
    request = SweepRequest(workload=name, op=op)
    plan = request.with_workloads(request.plan(), is_inherited=False)
    tensors = bnaudit.strategies.tensors(values_of(plan.workloads[0], shape, "fp32", "fp32", plan))
    return facts(*(tensors[name] for name in ("x", "dy", "weight", "bias")))


def spread(values):
    return " / ".join(f"{value:.2g}" for value in np.quantile(values, QUANTILES))


def compare(model, layers, hardest_by, ours):
    hardest = max(layers, key=lambda layer: layer[hardest_by].max())
    print(f"\n| Median / 90% / largest | {model} | Its hardest layer | A workload |\n|---|---|---|---|")
    for name, values in ours.items():
        whole = np.concatenate([layer[name] for layer in layers])
        print(f"| {name} | {spread(whole)} | {spread(hardest[name])} | {spread(values)} |")


if __name__ == "__main__":
    chosen = sys.argv[1:] or ("resnet50", "transformer")
    if "resnet50" in chosen:
        ours = of_workload("resnet50", "batch_norm", (32, DISTINCT_CHANNELS, 56, 56))
        compare("ResNet-50", of_resnet50(), "offset of x", ours)
    if "transformer" in chosen:
        compare("GPT-2", of_gpt2(), "std of x", of_workload("transformer", "layer_norm", (4, 256, 768)))
