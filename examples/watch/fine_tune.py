"""A bf16 fine-tune whose training loss is low and whose validation accuracy is poor. Needs scikit-learn.

bnaudit watch examples/watch/fine_tune.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float().view(-1, 1, 8, 8) / 16
TRAINING = 1400


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs, momentum=0.01), nn.ReLU())


def train(model, data, steps):
    optimiser = torch.optim.SGD(model.train().parameters(), 0.05, momentum=0.9)
    for _ in range(steps):
        batch = torch.randint(TRAINING, (64,))
        loss = nn.functional.cross_entropy(model(data[batch]).float(), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        accuracy = (model.eval()(data[TRAINING:]).argmax(1) == labels[TRAINING:]).float().mean()
    print(f"training loss {loss.item():.4f}, validation accuracy {accuracy:.1%}")


model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(512, 10))
train(model, images, 200)

model.to(torch.bfloat16)
brighter = (images + 3).to(torch.bfloat16)
train(model, brighter, 800)
