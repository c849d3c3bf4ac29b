"""Draw gauges for two recipes: `python recipes/draw_gauges.py` writes the folder gauges/."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "What does the gauge read?"
READINGS = ("empty", "low", "half", "full")
FILLED = (0.0, 0.2, 0.5, 1.0)


def draw(level: int, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (256, 256), tuple(chance.randrange(200, 256) for _ in range(3)))
    left, top = chance.randrange(10, 40), chance.randrange(30, 150)
    width, height = chance.randrange(170, 205), chance.randrange(50, 80)
    colour, pen = tuple(chance.randrange(160) for _ in range(3)), ImageDraw.Draw(image)
    pen.rectangle((left, top, left + FILLED[level] * width, top + height), fill=colour)
    pen.rectangle((left, top, left + width, top + height), outline="black", width=4)
    return image


def write(folder: Path, name: str, count: int) -> None:
    chance, rows = random.Random(name), []
    for number in range(count):
        level = number % len(READINGS)
        path = f"{name}/{READINGS[level]}/{number}.png"
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        draw(level, chance).save(folder / path)
        rows.append({"images": [path], "prompt": f"<image>{QUESTION}", "completion": READINGS[level]})
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "gauges")
    out.mkdir()
    write(out, "train", 96)
    write(out, "test", 16)
