"""A pretrained Vision Transformer, from photos to labels and embeddings."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from patchloom.data.images import as_images, open_image, preprocess
from patchloom.data.readers.paths import is_path
from patchloom.errors import InputError
from patchloom.feedback import progress_bar
from patchloom.runtime import graphs
from patchloom.runtime.overlap import overlapped
from patchloom.store.checkpoints import KIND, Checkpoint
from patchloom.store.folder import save_model
from patchloom.training.calibration import softmax

if TYPE_CHECKING:
    import pandas as pd

    from patchloom.nn.photo_model import PhotoModel

_TORCH_BATCH = 16
_LABEL_COLUMNS = {
    "path": "string",
    "label": "string",
    "class_index": "int64",
    "probability": "float64",
    "error": "string",
}
_EMBEDDING_COLUMNS = {"path": "string", "embedding": "vector", "error": "string"}


class ImageModel:
    """What `patchloom.load` returns for an image checkpoint.

    `images` is a file, a folder or a glob, a PIL image, an (H, W, C) or (B, H, W, C) array, or a list of images.
    """

    kind = KIND

    def __init__(self, checkpoint: Checkpoint, precision: str = "auto", device: str = "auto") -> None:
        self.checkpoint, self.precision = checkpoint, precision
        self.progress: bool | None = None
        self.device = "cpu"
        if device != "cpu" and (device != "auto" or _may_have_gpu()):
            from patchloom.training.devices import resolve_device

            self.device = str(resolve_device(device))

    def __repr__(self) -> str:
        return f"ImageModel({self.checkpoint.name!r}, precision={self.precision!r}, device={self.device!r})"

    @property
    def classes_(self) -> np.ndarray:
        return np.array(self.checkpoint.labels, object)

    def predict(self, images: Any) -> np.ndarray:
        """A label for each image."""
        return self.classes_[self.predict_logits(images).argmax(1)]

    def predict_proba(self, images: Any) -> np.ndarray:
        """(images, classes), in the order of `classes_`."""
        return softmax(self.predict_logits(images))

    def predict_logits(self, images: Any) -> np.ndarray:
        self._check_head()
        return self.outputs(images)[:, self._width :]

    def embed(self, images: Any) -> np.ndarray:
        """The class token after the last LayerNorm: (images, width)."""
        return self.outputs(images)[:, : self._width]

    def annotate(self, images: Any) -> "pd.DataFrame":
        """The table that `patchloom predict` writes. An image that cannot be read costs only its own row."""
        import pandas as pd

        columns, rows = self.rows(images)
        return pd.DataFrame(rows, columns=list(columns)).astype({"class_index": "Int64"})

    def rows(self, images: Any, embed: bool = False) -> tuple[dict[str, str], Iterator[tuple[Any, ...]]]:
        """The columns of a result with their types, and its rows as they are computed."""
        if not embed:
            self._check_head()
        items, columns = as_images(images), _EMBEDDING_COLUMNS if embed else _LABEL_COLUMNS

        def row(item: Any, output: np.ndarray | InputError) -> tuple[Any, ...]:
            path = str(item) if is_path(item) else None
            if isinstance(output, InputError):
                return path, *[None] * (len(columns) - 2), str(output)
            if embed:
                return path, output[: self._width], None
            probabilities = softmax(output[self._width :])
            best = int(probabilities.argmax())
            return path, self.checkpoint.labels[best], best, float(f"{probabilities[best]:.6g}"), None

        outputs = self._stream(items)
        return columns, (row(item, output) for output, item in zip(outputs, items, strict=True))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a patchloom model folder, which opens with no hub."""
        arrays = {name: tensor.numpy() for name, tensor in self._module().vit.state_dict().items()}
        save_model(folder, KIND, self.checkpoint.settings(), arrays)

    @property
    def _width(self) -> int:
        return self.checkpoint.config.encoder.width

    def _check_head(self) -> None:
        if not self.checkpoint.config.classes:
            raise InputError(f"{self.checkpoint.name} has no classification head, so it can only embed")

    def _module(self) -> "PhotoModel":
        from patchloom.nn.photo_model import PhotoModel
        from patchloom.nn.vit import ViT

        return PhotoModel(ViT.from_pretrained(self.checkpoint), self.checkpoint.preprocessing).eval()

    @cached_property
    def _runner(self) -> Callable[[np.ndarray], np.ndarray]:
        checkpoint = self.checkpoint
        if self.device == "cpu" and graphs.is_available():
            file = checkpoint.weights.stat()
            identity = checkpoint.weights.resolve(), file.st_size, file.st_mtime_ns, file.st_ctime_ns
            identity_text = repr((identity, checkpoint.config, checkpoint.preprocessing))
            shape = (1, *checkpoint.preprocessing.size, 3)
            return graphs.Graph(identity_text, self._module, shape, exact=self.precision == "float32")
        import torch

        module = self._module().to(self.device)
        return torch.inference_mode()(lambda pixels: module(torch.from_numpy(pixels).to(self.device)).cpu().numpy())

    def _pixels(self, image: Any) -> np.ndarray | InputError:
        try:
            return preprocess(open_image(image), self.checkpoint.preprocessing)
        except InputError as error:
            return error

    def _stream(self, items: list[Any]) -> Iterator[np.ndarray | InputError]:
        """For each image in order, its row of `PhotoModel`'s output, or why it could not be read."""
        run = self._runner  # here, not in the generator: a bad model is refused before any row is written

        def alone(item: Any) -> np.ndarray | InputError:
            pixels = self._pixels(item)
            return pixels if isinstance(pixels, InputError) else run(pixels[None])[0]

        def in_batches() -> Iterator[np.ndarray | InputError]:
            decoded = overlapped(self._pixels, items, min(8, os.cpu_count() or 1))
            while batch := list(islice(decoded, _TORCH_BATCH)):
                good = [pixels for pixels in batch if not isinstance(pixels, InputError)]
                outputs = iter(run(np.stack(good)) if good else ())
                yield from (pixels if isinstance(pixels, InputError) else next(outputs) for pixels in batch)

        def with_progress() -> Iterator[np.ndarray | InputError]:
            # One thread more than the graph has streams: it decodes while they compute.
            outputs = overlapped(alone, items, run.streams + 1) if isinstance(run, graphs.Graph) else in_batches()
            with progress_bar("Images", self.progress if len(items) > 8 else False) as show:
                for done, output in enumerate(outputs, 1):
                    show(done / len(items))
                    yield output

        return with_progress()

    def outputs(self, images: Any) -> np.ndarray:
        """For each image, its embedding and then its logits, from one pass."""
        items = as_images(images)
        outputs = np.empty((len(items), self._width + self.checkpoint.config.classes), np.float32)
        for index, output in enumerate(self._stream(items)):
            if isinstance(output, InputError):
                raise output
            outputs[index] = output
        return outputs


def _may_have_gpu() -> bool:
    """Without importing torch, which takes longer than labelling a photo."""
    drivers = (
        "/proc/driver/nvidia/version",
        "/dev/nvidiactl",
        "/dev/dxg",
        "/dev/kfd",
        "C:/Windows/System32/nvcuda.dll",
    )
    return any(Path(driver).exists() for driver in drivers) and not version("torch").endswith("+cpu")
