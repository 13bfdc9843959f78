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

QUANTILES = (0.1, 0.5, 0.9, 0.99, 1.0)


def facts(x, dy, weight, bias):
    """Each figure, with one value for each channel."""
    x, dy = (t.detach().double().transpose(0, 1).flatten(1) for t in (x, dy))
    std, mean = torch.std_mean(x, 1, keepdim=True)
    xh, spread = (x - mean) / std, dy.std(1)
    figures = {
        "|mean|/std of x": (mean / std).abs()[:, 0],
        "std of x": std[:, 0],
        "kurtosis of x": (xh**4).mean(1),
        "|correlation| of dy with x": ((dy * xh).mean(1) / spread).abs(),
        "|mean|/std of dy": (dy.mean(1) / spread).abs(),
        "std of dy": spread,
        "weight": weight.detach().double(),
        "|bias|": bias.detach().double().abs(),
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
    torch.nn.functional.cross_entropy(model(images).logits, labels).backward()
    return layers[::-1]


if __name__ == "__main__":
    layers = of_resnet50()
    for name in layers[0]:
        print(name, np.quantile(np.concatenate([l[name] for l in layers]), QUANTILES).round(7))
    for i, l in enumerate(layers):
        print(
            i,
            len(l["weight"]),
            *[np.quantile(l[k], (0.5, 0.9, 1)).round(2) for k in list(l)[:5]],
            np.median(l["std of dy"]).round(7),
        )
