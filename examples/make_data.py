"""Write the simulated files that the manual's examples read, into the current folder.

python examples/make_data.py [ROWS]
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from elsewise.simulate.latent import decoder_bcd_problem
from elsewise.simulate.screens import as_cells, knockout_problem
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


def study(rows, rng):
    """A course adds 2 to earnings. Drive, which nobody measured, raises both."""
    age, school, drive = rng.normal(35, 8, rows), rng.normal(12, 2, rows), rng.normal(size=rows)
    invited = rng.random(rows) < 0.5
    urge = (school - 12) / 3 - (age - 35) / 16 + 0.6 * drive + 1.6 * invited - 0.8
    course = urge + rng.normal(size=rows) > 0
    earnings = 5 + school + 4 * np.log(age) + 2 * course + drive + rng.normal(0, 1.5, rows)
    columns = {"age": age, "school": school, "invited": invited, "course": course.astype(int)}
    return pd.DataFrame(columns | {"earnings": earnings}).round(2)


def plates(rows, rng):
    """The chain raf -> mek -> erk beside an unrelated p38, on plates that each add an offset."""
    plate = np.arange(rows) % 4
    noise = rng.normal(size=(4, rows))
    mek = np.where(plate == 2, -2 + noise[1] / 2, noise[0] + noise[1])
    erk = np.where(plate == 3, -2 + noise[2] / 2, 0.8 * mek + noise[2])
    frame = pd.DataFrame({"raf": noise[0], "mek": mek, "erk": erk, "p38": noise[3]})
    frame += np.array([0, 1.5, 0.5, -1])[plate, None]
    names, targets = np.array([["monday", "tuesday", "mek off", "erk off"], ["", "", "mek", "erk"]])
    return frame.assign(plate=names[plate], target=targets[plate])


def write_screen(rows, path):
    """Knockouts of four regulators, seen as counts. A fifth target, z4, does nothing."""
    problem = knockout_problem(1, 4, rows=max(rows // 2, 200))
    cells = as_cells(problem, min(600, rows), 0).to_anndata()
    target = problem.intervened.idxmax(axis=1).where(problem.intervened.any(axis=1), "ctrl")
    cells.obs["target"] = target.mask((target == "ctrl") & (target.index % 3 == 0), "z4").to_numpy()
    cells.write_h5ad(path)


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
    study(rows, rng).to_csv("study.csv", index=False)
    plates(rows, rng).to_csv("plates.csv", index=False)
    write_scans(rows, Path("scans"))
    if find_spec("anndata"):
        write_screen(rows, "screen.h5ad")
    experiments = {"intervened": sensors.intervened, "values": sensors.values}
    np.savez("sensors.npz", x=sensors.x, names=list(sensors.values), **experiments)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
