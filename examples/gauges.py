"""Draws gauges, and writes a zip that teaches a model to read them.

python examples/gauges.py gauges.zip --rows 300
"""

import argparse
import csv
import io
import math
import random
import zipfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Which zone is the needle in?"
# Nothing in a picture names its zone, so a model has to learn them.
ZONES = ("idle", "normal", "high", "danger")


def gauge(value: float, seed: int = 0, size: int = 256) -> Image.Image:
    """A dial from 0 to 100, whose colours, place and size vary with the seed."""
    rng = random.Random(seed)
    image = Image.new("RGB", (size, size), tuple(rng.randint(170, 255) for _ in range(3)))
    draw = ImageDraw.Draw(image)
    x, y, radius = size * rng.uniform(0.47, 0.53), size * rng.uniform(0.6, 0.7), size * rng.uniform(0.4, 0.46)

    def point(at: float, reach: float) -> tuple[float, float]:
        angle = math.pi * (1 - at / 100)
        return x + radius * reach * math.cos(angle), y - radius * reach * math.sin(angle)

    draw.pieslice((x - radius, y - radius, x + radius, y + radius), 180, 360, "white", "black", 2)
    for tick in range(0, 101, 25):
        draw.line([point(tick, 0.88), point(tick, 1)], "black", 2)
        draw.text(point(tick, 0.74), str(tick), "black", ImageFont.load_default(max(size // 18, 6)), "mb")
    draw.line([(x, y), point(value, 0.92)], "red", max(size // 36, 1))
    draw.circle((x, y), size / 30, "black")
    return image


def write_zip(path: Path, rows: int, seed: int = 0, size: int = 256) -> None:
    rng = random.Random(seed)
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["image", "question", "answer"])
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(rows):
            zone, name = number % len(ZONES), f"images/{number:05}.png"
            with archive.open(name, "w") as file:
                gauge(25 * zone + rng.uniform(4, 21), rng.getrandbits(32), size).save(file, "PNG")
            writer.writerow([name, QUESTION, ZONES[zone]])
        archive.writestr("gauges.csv", table.getvalue())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a zip of drawn gauges, with a CSV that gives each one's zone.")
    parser.add_argument("path", type=Path)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=256, help="pixels on each side")
    write_zip(**vars(parser.parse_args()))
