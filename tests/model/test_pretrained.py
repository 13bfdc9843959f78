"""Real weights on real photos."""

import copy
import json
import runpy
from pathlib import Path

import pytest
import torch

import bnaudit
from bnaudit import cli
from bnaudit.errors import InputError

pytestmark = pytest.mark.pretrained
RESNET50 = "microsoft/resnet-50"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "model_photos.py")
    return script["write_photos"](tmp_path_factory.mktemp("photos"))


def test_resnet50_survives_both_formats(photos, tmp_path, capsys):
    data = ["--data", str(photos), "--samples", "2", "--batch-size", "2"]
    options = [
        "--dtype",
        "fp16,bf16",
        "--policy",
        "all",
        "--strict",
        "--max-error",
        "0.03",
        "--no-train",
        "--json",
    ]
    assert cli.run(["model", f"hf:{RESNET50}", *data, *options, "--out", str(tmp_path)]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["unaudited"], summary["warnings"]) == ([], [])
    for result, usual in zip(summary["results"], (1e-3, 1e-2), strict=True):
        layers, (fp32, *policies) = result["layers"], result["policies"]
        assert (len(layers), sum(layer["shape"][1] for layer in layers)) == (53, 26_560)
        assert (result["fragile"], result["advice"]["verdict"]) == ([], "all_safe")
        assert (result["labelled"], result["reference_accuracy"]) == (1, 1)
        assert fp32["error"] < 1e-5 and policies[-1]["detail"] == "53 of 53 calls folded"
        assert all(
            usual / 3 < policy["error"] < usual * 3 and policy["agreement"] == 1 for policy in policies
        )
        assert 8 < max(layer["offset"] for layer in layers) < 20
        assert all(len(layer["kernels"]) == 2 for layer in layers)
    layers = summary["results"][0]["layers"]
    assert 150 < sum(layer["underflowing"] for layer in layers) < 180
    assert max(layer["largest_running_var"] for layer in layers) == pytest.approx(2889.7, rel=1e-4)
    assert (tmp_path / "index.html").read_text().count("<img") == 8


def test_a_layer_planted_in_resnet50_is_the_one_named(photos):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(RESNET50)
    block = model.resnet.encoder.stages[2].layers[0].layer[1]
    with torch.no_grad():  # the same function in exact arithmetic, but for eps
        block.convolution.weight *= 64
        block.normalization.running_mean *= 64
        block.normalization.running_var *= 64**2
    batch = AutoImageProcessor.from_pretrained(RESNET50)(
        Image.open(min(photos.glob("espresso/*"))), return_tensors="pt"
    )
    result = bnaudit.audit_model(model, batch, advise=True, train=False, path="torch.cpu.contiguous").result()
    assert (
        result.fragile == result.advice.layers == ("resnet.encoder.stages.2.layers.0.layer.1.normalization",)
    )
    fixed = bnaudit.keep_batchnorm_fp32(copy.deepcopy(model), "fp16", result.advice.layers)
    with torch.no_grad():  # on torch's own fp16 convolutions
        exact, got = model(**batch).logits, fixed(batch["pixel_values"].half()).logits
    assert (got - exact).norm() / exact.norm() < 3e-3 < 0.02 < result.policy("cast").error


def test_a_checkpoints_own_code_is_not_run(tmp_path):
    config = {"model_type": "home_made", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    with pytest.raises(InputError, match="needs its own code"):
        bnaudit.audit_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_a_transformers_own_norms_are_audited(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    ViTForImageClassification(config).save_pretrained(tmp_path)
    layers = bnaudit.audit_model(f"hf:{tmp_path}", samples=1).result().layers
    assert [layer.op for layer in layers] == ["layer_norm"] * 3


def test_distilgpt2_in_bf16_needs_its_head_in_fp32_and_not_its_norms():
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "distilbert/distilgpt2", " ".join(topics["execmodel"].split())
    model = AutoModelForCausalLM.from_pretrained(name)
    advice = bnaudit.audit_model(model, [text], dtype="bf16", samples=4, train=False).advice
    assert (advice.outcome, advice.modules) == ("fail", ("lm_head",))
    ids = AutoTokenizer.from_pretrained(name)(topics["objects"][:1500], return_tensors="pt").input_ids
    fixed = eval(advice.code, {"bnaudit": bnaudit, "model": copy.deepcopy(model)})
    with torch.no_grad():  # on other text, and on torch's own bf16 kernels
        exact, kept, cast = (
            each(ids).logits.argmax(2) for each in (model, fixed, copy.deepcopy(model).bfloat16())
        )
    assert 3 * (kept != exact).sum() < (cast != exact).sum()


def test_a_watch_names_the_first_layer_in_channels_last_alone():
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = torch.nn.functional.interpolate(pixels.float().view(-1, 1, 8, 8), size=32, mode="bilinear")
    images, nn, at_fault = images + torch.tensor([20.0, 50.0, 100.0]).view(1, 3, 1, 1), torch.nn, {}
    for layout in (torch.channels_last, torch.contiguous_format):
        torch.manual_seed(0)
        stem = nn.BatchNorm2d(3), nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8)
        model = nn.Sequential(*stem, nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
        with bnaudit.watch(model, quiet=True, every=4) as watched:
            for batch in torch.randperm(len(labels)).chunk(14):
                optimiser.zero_grad()
                y = model(images[batch].contiguous(memory_format=layout))
                nn.functional.cross_entropy(y, labels[batch]).backward()
                optimiser.step()
        at_fault[layout] = [layer.name for layer in watched.layers if layer.grade != "accurate"]
    assert (at_fault[torch.channels_last][:1], at_fault[torch.contiguous_format]) == (["0"], [])


@pytest.mark.parametrize(
    ("script", "cast", "is_well"),
    [
        ("fine_tune.py", "model.to(torch.bfloat16)\n", lambda last: float(last.split()[-1].rstrip("%")) > 90),
        ("transformer.py", "", lambda last: float(last.split()[-1]) < 0.1),
    ],
)
def test_the_fix_that_a_watch_gives_mends_the_example(script, cast, is_well, capsys):
    source = (Path(__file__).parents[2] / "examples" / "watch" / script).read_text()
    with bnaudit.watch(quiet=True) as watched:
        exec(source, {})
    assert not is_well(capsys.readouterr().out.splitlines()[-1])
    summary = watched.summary()
    (first, *_) = summary["non_finite"] or [summary["layers"][0]["drift"]]
    code, place = first["explanation"]["fixes"][0]["code"], cast or "optimiser, scaler ="
    exec(source.replace(place, f"{code}\n{'' if cast else place}"), {})
    assert is_well(capsys.readouterr().out.splitlines()[-1])
