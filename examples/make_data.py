"""Write the simulated files that the manual's examples read, into the current folder.

python examples/make_data.py [ROWS]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from elsewise.simulate.latent import decoder_bcd_problem
from elsewise.simulate.shapes import Shapes


def patients(rows, rng):
    age, smoker = rng.normal(60, 9, rows), rng.random(rows) < 0.4
    dose = rng.gamma(6, age / 36)
    pressure = 110 + 0.6 * age - 1.2 * dose + rng.normal(0, 6, rows)
    stroke = (pressure - 138) / 8 + 1.2 * smoker + rng.logistic(size=rows) > 0
    columns = {"age": age, "smoker": smoker, "dose": dose, "pressure": pressure, "stroke": stroke}
    return pd.DataFrame(columns).round(2)


def cells(rows, rng):
    """A chain of three proteins. In a third of the rows an experiment set the middle one."""
    raf, was_set = rng.normal(size=rows), np.arange(rows) % 3 == 0
    mek = np.where(was_set, rng.normal(0, 2, rows), raf + rng.normal(size=rows))
    erk = 0.8 * mek + rng.normal(size=rows)
    target = np.where(was_set, "mek", "")
    return pd.DataFrame({"raf": raf, "mek": mek, "erk": erk, "target": target})


def write_scans(rows, folder):
    shapes = Shapes(rows).render()
    table = shapes.to_frame().assign(file_name=[f"{row:05}.png" for row in range(rows)])
    folder.mkdir(exist_ok=True)
    for name, image in zip(table["file_name"], shapes["image"], strict=True):
        Image.fromarray(image).save(folder / name)
    table.to_csv(folder / "metadata.csv", index=False)


def main(rows=2000):
    rng, sensors = np.random.default_rng(0), decoder_bcd_problem(0)
    patients(rows, rng).to_csv("patients.csv", index=False)
    patients(rows // 2, rng).to_csv("new-patients.csv", index=False)
    cells(rows, rng).to_csv("cells.csv", index=False)
    write_scans(rows, Path("scans"))
    experiments = {"intervened": sensors.intervened, "values": sensors.values}
    np.savez("sensors.npz", x=sensors.x, names=list(sensors.values), **experiments)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
