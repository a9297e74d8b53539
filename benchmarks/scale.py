"""Train on 4 GB of images, and ask about all of them, watching the process's own memory.

python benchmarks/scale.py [GIGABYTES]

It needs twice that much room in the temporary folder, and Linux.
"""

import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import elsewise as ew
from common import header, row, timed
from elsewise.simulate.image_scores import image_error
from elsewise.simulate.shapes import GRAPH, Shapes

DISTINCT, MAGNIFICATION = 5000, 4


def watch_memory(readings):
    """Anonymous memory. Pages of mapped files belong to the kernel's cache, which gives way."""
    while True:
        status = Path("/proc/self/status").read_text()
        readings.append(1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1e9)
        time.sleep(0.02)


def write_images(path, gigabytes):
    """256×256 colour shapes. They repeat, since only their size matters here."""
    shapes, side = Shapes(DISTINCT).render(), 64 * MAGNIFICATION
    cases = np.arange(np.ceil(gigabytes * 1e9 / (side**2 * 3)), dtype=int) % DISTINCT
    images = np.lib.format.open_memmap(path, "w+", np.uint8, (len(cases), side, side, 3))
    for position, case in enumerate(cases):
        images[position] = shapes["image"][case].repeat(MAGNIFICATION, 0).repeat(MAGNIFICATION, 1)
    return shapes.to_frame().iloc[cases].reset_index(drop=True)


def main(gigabytes=4):
    readings = []
    threading.Thread(target=watch_memory, args=(readings,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        frame = write_images(path := Path(folder) / "images.npy", float(gigabytes))
        data = ew.Dataset(frame, arrays={"image": np.load(path, mmap_mode="r")})
        header(f"{len(data):,} images, {data['image'].nbytes / 1e9:.1f} GB", "seconds", "peak GB")
        model, seconds = timed(ew.SCM(GRAPH).fit, data, time_limit=200)
        row("fit", seconds, max(readings))
        print("one pass:", model.mechanisms["image"].can_edit_directly, flush=True)
        readings.clear()
        answer, seconds = timed(model.counterfactual, data, {"x": lambda x: 64 - x})
        row("counterfactuals of them all", seconds, max(readings))
        print(
            f"\nthe last 20 move by {image_error(answer['image'][-20:], data['image'][-20:]):.1f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
