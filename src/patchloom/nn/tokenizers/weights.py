"""A network's parameters as tokens, and a transformer from weights to weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import MAX_TOKENS, InputError, check_limit, listed
from patchloom.nn.encoder import Encoder
from patchloom.nn.positions import small_random
from patchloom.nn.tokens import Tokens
from patchloom.store.configs import EncoderConfig

Weights = Mapping[str, Tensor]


class WeightTokenizer(nn.Module):
    """Cuts the weights of networks shaped like `template` into chunks. A token knows its layer, unit and offset.

    A layer is a module's tensors. A unit is a row of its weight followed by its bias, and no chunk spans two units.
    A batch of networks is a mapping whose tensors have one more leading axis, as `torch.func` uses.

    >>> network = nn.Linear(5, 2)
    >>> tokenizer = WeightTokenizer(network, chunk=4, width=8)
    >>> tokenizer.places.tolist()
    [[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]]
    >>> torch.equal(tokenizer.join(tokenizer.cut(network.state_dict()))["weight"], network.weight)
    True
    """

    index: Tensor  # (N, chunk): places in the flattened weights; one past their end for padding
    inverse: Tensor
    places: Tensor  # (N, 3): layer, unit, offset

    def __init__(self, template: nn.Module | Weights, chunk: int, width: int) -> None:
        super().__init__()
        tensors = dict(template.named_parameters()) if isinstance(template, nn.Module) else template
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if chunk < 1 or not self.shapes:
            raise InputError(f"needs a network with parameters and a positive chunk, got {len(tensors)} and {chunk}")
        layers, total = dict[tuple[str, int], list[Tensor]](), 0
        for name, shape in self.shapes.items():
            units = shape[0] if shape else 1
            indices = torch.arange(total, total := total + shape.numel()).view(units, -1)
            layers.setdefault((name.rpartition(".")[0], units), []).append(indices)
        chunks, places = [], []
        for layer, rows in enumerate(torch.cat(parts, 1) for parts in layers.values()):
            rows = functional.pad(rows, (0, -rows.shape[1] % chunk), value=total).unflatten(1, (-1, chunk))
            chunks.append(rows.flatten(0, 1))
            places.append(torch.cartesian_prod(torch.tensor([layer]), *map(torch.arange, rows.shape[:2])))
        self.register_buffer("index", torch.cat(chunks), persistent=False)
        self.register_buffer("inverse", self.index.flatten().argsort()[:total], persistent=False)
        self.register_buffer("places", torch.cat(places), persistent=False)
        self.projection = nn.Linear(chunk, width)
        self.positions = nn.ParameterList(small_random(int(column.max()) + 1, width) for column in self.places.T)

    def cut(self, weights: Weights) -> Tensor:
        """(..., N, chunk), with zeros after the end of each unit."""
        if absent := [name for name in self.shapes if name not in weights]:
            raise InputError(f"the weights lack {listed(absent)}")
        name, shape = next(iter(self.shapes.items()))
        batch = weights[name].shape[: weights[name].ndim - len(shape)]
        for name, shape in self.shapes.items():
            if weights[name].shape != batch + shape:
                raise InputError(f"expected {name} of shape {tuple(batch + shape)}, got {tuple(weights[name].shape)}")
        flat = torch.cat([weights[name].reshape(*batch, -1) for name in self.shapes], -1)
        return functional.pad(flat, (0, 1))[..., self.index]

    def join(self, chunks: Tensor) -> dict[str, Tensor]:
        """The exact inverse of `cut`."""
        parts = chunks.flatten(-2)[..., self.inverse].split([shape.numel() for shape in self.shapes.values()], -1)
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(part.shape[:-1] + shape) for (name, shape), part in named}

    def forward(self, chunks: Tensor) -> Tokens:
        where = sum(table[column] for table, column in zip(self.positions, self.places.T, strict=True))
        return Tokens(self.projection(chunks) + where, source=self.places[:, 0])


class WeightTransformer(nn.Module):
    """From a batch of networks' weights to new weights of the same shapes. It starts as the identity."""

    def __init__(
        self, template: nn.Module | Weights, chunk: int, width: int = 64, depth: int = 2, heads: int = 2
    ) -> None:
        super().__init__()
        self.tokenizer = WeightTokenizer(template, chunk, width)
        check_limit("tokens in one attention span", len(self.tokenizer.index), MAX_TOKENS, "use a longer chunk")
        self.encoder = Encoder(EncoderConfig(width, depth, heads, hidden=2 * width))
        self.head = nn.Linear(width, 2 * chunk)  # a gain and an offset for each weight
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)

    def forward(self, weights: Weights) -> dict[str, Tensor]:
        chunks = self.tokenizer.cut(weights)
        gain, offset = self.head(self.encoder(self.tokenizer(chunks)).values).chunk(2, -1)
        return self.tokenizer.join(chunks * (1 + gain) + offset)
