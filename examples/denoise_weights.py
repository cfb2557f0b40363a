"""Weights to weights: train many small digit classifiers, then a transformer that takes noise out of their weights.

    python examples/denoise_weights.py

The score is the accuracy of the rebuilt networks. Neither those networks nor the digits that score them are trained on.
The digits ship with scikit-learn (Alpaydin and Kaynak, UCI repository, 1998).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call, stack_module_state, vmap

from patchloom.nn import WeightTransformer

NETWORKS, HELD_OUT, NOISE = 600, 100, 1.0  # the noise is in spreads of each tensor


def small_network():
    return nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))


def logits(weights, images):
    return vmap(lambda own: functional_call(template, own, images))(weights)


def train(parameters, loss, steps, rate):
    optimiser = torch.optim.AdamW(parameters, rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def noisy(weights):
    return {name: own + NOISE * spreads[name] * torch.randn_like(own) for name, own in weights.items()}


def classifying_loss():
    batch = torch.randint(1400, (64,))
    return nn.functional.cross_entropy(logits(zoo, digits[batch]).transpose(1, 2), answers[:, batch]) * NETWORKS


def denoising_loss():
    batch = torch.randint(HELD_OUT, NETWORKS, (32,))
    clean = {name: own[batch] for name, own in zoo.items()}
    cut = denoiser.tokenizer.cut
    return (cut(denoiser(noisy(clean))) - cut(clean)).square().mean()


torch.manual_seed(0)
digits, labels = map(torch.tensor, load_digits(return_X_y=True))
digits = ((digits - digits[:1400].mean(0)) / 8).float()
# Each network numbers the digits its own way, so no one set of weights can stand in for them all.
answers = torch.rand(NETWORKS, 10).argsort(1)[:, labels]
template, (zoo, _) = small_network(), stack_module_state([small_network() for _ in range(NETWORKS)])
train(zoo.values(), classifying_loss, steps=300, rate=0.03)
zoo = {name: own.detach() for name, own in zoo.items()}
spreads = {name: own[HELD_OUT:].std() for name, own in zoo.items()}

denoiser = WeightTransformer(template, chunk=65)
train(denoiser.parameters(), denoising_loss, steps=1500, rate=0.005)

with torch.no_grad():
    clean = {name: own[:HELD_OUT] for name, own in zoo.items()}
    damaged = noisy(clean)
    for name, weights in {"trained": clean, "with noise": damaged, "rebuilt": denoiser(damaged)}.items():
        right = logits(weights, digits[1400:]).argmax(-1) == answers[:HELD_OUT, 1400:]
        print(f"{name}: accuracy {right.float().mean():.3f}")
