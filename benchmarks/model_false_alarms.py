"""How often ordinary small networks are told to keep a layer, and how often a planted layer is the one named.

python benchmarks/model_false_alarms.py [NETWORKS]
"""

import sys
from collections import Counter

import torch
from torch import nn

import bnaudit

BLOCKS, CHANNELS = 4, 8


def network(seed, planted=None):
    """Random weights, and the running statistics of random input. The planted variance overflows fp16."""
    torch.manual_seed(seed)
    model = nn.Sequential()
    for index in range(BLOCKS):
        conv = nn.Conv2d(CHANNELS if index else 3, CHANNELS, 3, padding=1)
        conv.weight.data *= 2000 if index == planted else 1
        model.add_module(f"conv{index}", conv)
        model.add_module(f"bn{index}", nn.BatchNorm2d(CHANNELS))
        model.add_module(f"relu{index}", nn.ReLU())
    model.add_module("head", nn.Sequential(nn.Flatten(), nn.Linear(64 * CHANNELS, 10)))
    with torch.no_grad():
        for _ in range(60):
            model(torch.randn(8, 3, 8, 8))
    return model


counts = Counter()
networks = int(sys.argv[1]) if sys.argv[1:] else 50
options = {
    "input_shape": "3,8,8",
    "batch_size": 8,
    "train": True,
    "steps": 2,
}
for seed in range(networks):
    for result in bnaudit.audit_model(network(seed), dtype="fp16,bf16", seed=seed, **options).results:
        counts[f"ordinary, {result.dtype} {result.mode}: all safe"] += result.advice.verdict == "all_safe"
        if result.advice.verdict != "all_safe":
            print(f"seed {seed}, {result.dtype} {result.mode}: {result.advice.text}")
    planted = seed % BLOCKS
    for result in bnaudit.audit_model(network(seed, planted), seed=seed, **options).results:
        is_named = result.fragile == result.advice.layers == (f"bn{planted}",)
        counts[f"planted, {result.dtype} {result.mode}: exactly that layer named and fixed"] += is_named
        if not is_named:
            print(f"seed {seed}, bn{planted} planted, {result.mode}: {result.advice.text}")
for what, count in counts.items():
    print(f"{what}: {count} of {networks}")
