"""Write the data of whisper.yaml: orders for a ship's helm, which espeak-ng speaks. The phrases are model-written.

usage: python recipes/make_speech.py [FOLDER]
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

SHIPS = ["Kestrel", "Marlin", "Osprey", "Petrel", "Halcyon", "Zephyr"]
ORDERS = ["steer for", "anchor off", "stand clear of", "tack toward", "heave to near"]
PLACES = ["Skerry Point", "Tern Rock", "Lorne Sound", "Gannet Reef", "Fulmar Bay", "Selkie Shoal"]
VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb-scotland"]
COUNTS = {"train": 64, "test": 16}


def write_speech(folder: Path) -> None:
    """No sentence is in both files."""
    draw = random.Random(0)
    texts = [f"{ship}, {order} {place}." for ship in SHIPS for order in ORDERS for place in PLACES]
    draw.shuffle(texts)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in COUNTS.items():
        rows = [{"audio": f"{split}-{number}.wav", "text": texts.pop(), "language": "en"} for number in range(count)]
        for row in rows:
            voice = ["-v", draw.choice(VOICES), "-s", str(draw.randint(140, 180))]
            subprocess.run(["espeak-ng", *voice, "-w", folder / row["audio"], row["text"]], check=True)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    if shutil.which("espeak-ng") is None:
        sys.exit("This needs espeak-ng: `apt install espeak-ng`, or `brew install espeak-ng`.")
    write_speech(Path(sys.argv[1] if sys.argv[1:] else "runs/speech"))
