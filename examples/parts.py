"""Write photos of simulated washers, laid out as MVTec AD is: python examples/parts.py washers/"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, map_coordinates

DEFECTS = ("scratch", "pit", "stain", "chip")


def washer(seed: int, defect: str | None = None, side: int = 256, scale: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """A turned steel washer on a belt, from 0 to 1, and the mask of its defect. `scale` sizes the defect."""
    random = np.random.default_rng(seed)
    centre = 0.5 + random.uniform(-0.04, 0.04, 2)
    y, x = np.mgrid[:side, :side] / side - centre[:, None, None]
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    grooves = map_coordinates(gaussian_filter(random.normal(size=300), 0.8), [radius * 300], order=1)
    steel = 0.62 + 0.05 * grooves + 0.07 * np.cos(2 * angle + random.uniform(0, 6.3))
    belt = 0.18 + 0.1 * gaussian_filter(random.normal(size=(side, side)), 1.5)
    inside = (np.minimum(0.42 - radius, radius - 0.15) * side + 0.5).clip(0, 1)

    canvas, turn, size = Image.new("L", (side, side)), random.uniform(0, 6.3), scale * side
    at = side * (centre[::-1] + (0.42 if defect == "chip" else 0.285) * np.array([np.cos(turn), np.sin(turn)]))
    if defect == "scratch":
        reach = size * random.uniform(0.04, 0.08) * np.array([np.cos(turn + 0.5), np.sin(turn + 0.5)])
        ImageDraw.Draw(canvas).line([*(at - reach), *(at + reach)], 255, max(1, round(size / 170)))
    elif defect:
        reach = size * {"pit": 0.011, "stain": 0.05, "chip": 0.025}[defect] * random.uniform(0.7, 1.3, 2)
        ImageDraw.Draw(canvas).ellipse([*(at - reach), *(at + reach)], 255)
    mask = np.asarray(canvas) / 255 * (inside > 0.5)
    soft = gaussian_filter(mask, size / 100 if defect == "stain" else 0.6)
    if defect == "chip":
        inside = inside * (1 - soft)
    elif defect:
        steel = steel + soft * {"scratch": 0.2, "pit": -0.3, "stain": -0.12}[defect]
    photo = (inside * steel + (1 - inside) * belt) * random.uniform(0.9, 1.1) + random.normal(0, 0.01, (side, side))
    return photo.clip(0, 1), mask > 0


def write(folder: Path, good: int = 100, tested: int = 40, each: int = 10, side: int = 256, scale: float = 1) -> None:
    """`good` photos to train on; `tested` good ones and `each` of every defect to test on."""
    parts = [("train", None)] * good + [("test", None)] * tested + [("test", kind) for kind in DEFECTS * each]
    for seed, (split, defect) in enumerate(parts):
        photo, mask = washer(seed, defect, side, scale)
        files = {f"{split}/{defect or 'good'}/{seed:04}.png": photo}
        for name, pixels in (files | ({f"ground_truth/{defect}/{seed:04}_mask.png": mask} if defect else {})).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.round(255 * pixels).astype(np.uint8)).save(folder / name, compress_level=1)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
