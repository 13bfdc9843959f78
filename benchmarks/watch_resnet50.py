"""Train ResNet-50 on random images, unwatched and watched, and compare the time and the bits.

The two runs are two processes that take turns, step by step, so that a busy machine slows both alike.

python benchmarks/watch_resnet50.py [--steps 200] [--batch 4] [--device cuda --autocast fp16] [--out DIR]
"""

import argparse
import hashlib
import multiprocessing
import sys
import time
from contextlib import nullcontext
from multiprocessing.connection import Connection, wait

import psutil
import torch
from torch import nn

import bnaudit
from bnaudit.watching import watcher

NO_DEVICE = 3


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        first, second = convolution(inputs, width, 1), convolution(width, width, 3, stride)
        self.body = nn.Sequential(
            first, nn.ReLU(True), second, nn.ReLU(True), convolution(width, 4 * width, 1)
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet50() -> nn.Module:
    model, inputs = nn.Sequential(convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            model.append(Bottleneck(inputs, width, 2 if width > 64 and not block else 1))
            inputs = 4 * width
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)])


def train(options: argparse.Namespace, is_watched: bool, other: Connection, results: Connection) -> None:
    """Sends the seconds that it did not spend waiting for the other, and a digest of the trained model."""
    torch.backends.cudnn.deterministic = True
    watcher.TIME_SHARE /= 2  # of the clock's time, half of which is the other run's
    torch.manual_seed(0)
    device, low = options.device, {"fp16": torch.float16, "bf16": torch.bfloat16}.get(options.autocast)
    layout = torch.channels_last if low else torch.contiguous_format
    model = resnet50().to(device, memory_format=layout)
    optimiser = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    scaler = torch.amp.GradScaler(device, enabled=low == torch.float16)
    other.recv()
    started, memory, steps = time.perf_counter(), [], options.steps
    with bnaudit.watch(model, out=options.out) if is_watched else nullcontext():
        for _ in range(steps):
            x = torch.randn(options.batch, 3, options.side, options.side, device=device).to(
                memory_format=layout
            )
            with torch.autocast(device, low, enabled=bool(low)):
                loss = nn.functional.cross_entropy(model(x), torch.randint(1000, (len(x),), device=device))
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            memory.append(psutil.Process().memory_info().rss / 1e6)
            started -= time.perf_counter()
            other.send(loss.item())
            other.recv()
            started += time.perf_counter()
    seconds, digest = time.perf_counter() - started, hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    if is_watched:
        early = max(memory[: steps // 4 + 1])
        print(f"Memory: {early:.0f} MB by a quarter of the steps, {max(memory):.0f} MB by the end")
    else:
        other.send(None)
    results.send((seconds, digest.hexdigest()))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("steps", 200), ("batch", 4), ("side", 224)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--autocast", choices=("fp16", "bf16"), help="and channels-last")
    parser.add_argument("--out", metavar="DIR")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Nothing watched: torch sees no NVIDIA GPU")
        return NO_DEVICE
    context = multiprocessing.get_context("spawn")
    ends, answers = context.Pipe(), [context.Pipe() for _ in range(2)]
    runs = [
        context.Process(target=train, args=(options, bool(at), ends[at], answers[at][1])) for at in (0, 1)
    ]
    for run in runs:
        run.start()
    ends[1].send(None)  # the unwatched run goes first
    wait([run.sentinel for run in runs])
    if any(run.exitcode for run in runs):
        for run in runs:
            run.kill()
        return 1
    (plain, before), (watched, after) = (answer.recv() for answer, _ in answers)
    is_same = before == after
    print(f"{plain:.1f} s unwatched, {watched:.1f} s watched: {watched / plain - 1:+.1%}")
    print(f"The same bits: {is_same}")
    return int(not is_same)


if __name__ == "__main__":
    sys.exit(main())
