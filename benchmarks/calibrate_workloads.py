"""What the batch norms of a pretrained ResNet-50 see in a training step, beside the workloads' values.

    python benchmarks/calibrate_workloads.py

The table in docs/workloads.md comes from it. Needs the `hf` and `notebooks` extras.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from model_photos import write_photos
from PIL import Image
from transformers import AutoModelForImageClassification

import bnaudit
from bnaudit.engine.request import SweepRequest
from bnaudit.inputs.workloads import values_of
from bnaudit.recipe import DISTINCT_CHANNELS

QUANTILES = (0.5, 0.9, 1.0)
LOSS_SCALE = 1024


def facts(x, dy, weight, bias):
    """Each figure, with one value for each channel."""
    x, dy = (t.detach().double().transpose(0, 1).flatten(1) for t in (x, dy))
    std, mean = torch.std_mean(x, 1, keepdim=True)
    xh, spread = (x - mean) / std, dy.std(1)
    figures = {
        "offset of x": (mean / std).abs()[:, 0],
        "std of x": std[:, 0],
        "kurtosis of x": (xh**4).mean(1),
        "correlation of dy with x": ((dy * xh).mean(1) / spread).abs(),
        "offset of dy": (dy.mean(1) / spread).abs(),
        "std of dy": spread,
        "size of the weight": weight.detach().double().abs(),
        "size of the bias": bias.detach().double().abs(),
    }
    alive = (std[:, 0] > 1e-6) & (spread > 0)
    return {name: values[alive].numpy() for name, values in figures.items()}


def photos():
    with tempfile.TemporaryDirectory() as folder:
        files = sorted(write_photos(Path(folder)).rglob("*.png"))
        pixels = np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in files]) / 255
    centred = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.from_numpy(centred).permute(0, 3, 1, 2).float().contiguous()


def of_resnet50():
    model, images, layers = (
        AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        photos(),
        [],
    )
    with torch.no_grad():
        labels = model(images).logits.argmax(1)

    def watch(layer, inputs, y):
        y.register_hook(lambda dy: layers.append(facts(inputs[0], dy, layer.weight, layer.bias)))
        return y.clone()  # the model adds to it in place

    for module in model.train().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(watch)
    (LOSS_SCALE * torch.nn.functional.cross_entropy(model(images).logits, labels)).backward()
    return layers


def of_workload():
    request = SweepRequest(workload="resnet50")
    plan = request.with_workloads(request.plan(), is_inherited=False)
    recipe = values_of(plan.workloads[0], (32, DISTINCT_CHANNELS, 56, 56), "fp32", "fp32", plan)
    tensors = bnaudit.strategies.tensors(recipe)
    return facts(*(tensors[name] for name in ("x", "dy", "weight", "bias")))


def spread(values):
    return " / ".join(f"{value:.2g}" for value in np.quantile(values, QUANTILES))


if __name__ == "__main__":
    layers, ours = of_resnet50(), of_workload()
    hardest = max(layers, key=lambda layer: layer["offset of x"].max())
    print("| Median / 90% / largest | ResNet-50 | Its hardest layer | A workload |\n|---|---|---|---|")
    for name, values in ours.items():
        whole = np.concatenate([layer[name] for layer in layers])
        print(f"| {name} | {spread(whole)} | {spread(hardest[name])} | {spread(values)} |")
