"""The data behind tests/saved, and the questions whose answers those files must keep giving."""

import numpy as np
import pandas as pd

import elsewise as ew


def every_kind():
    """Made without a random generator, whose stream could change between NumPy versions."""
    dose, first, second = np.sin(np.outer([1, 2.3, 3.7], np.arange(200.0)))
    pixels = np.sin(np.arange(200 * 16.0)).reshape(200, 4, 4)
    image = (100 + 40 * dose[:, None, None] + 30 * pixels).astype(np.uint8)
    frame = pd.DataFrame(
        {
            "dose": dose,
            "amount": np.exp(dose**2 + first / 3),
            "visits": np.rint(4 + 2 * dose + 2 * second),
            "grade": np.where(dose + first > 0, "high", "low"),
            "site": np.array(["a", "b", "c"])[np.rint(1 + second).astype(int)],
            "reading": dose + second,
        }
    )
    vector = np.column_stack(
        [dose + pixels[:, 0, 0] / 5, frame["amount"] + pixels[:, 0, 1] * second / 5, second]
    )
    kinds = {"visits": "count", "grade": ew.Ordinal(["low", "high"])}
    return ew.Dataset(
        frame,
        arrays={"image": image, "vector": vector, "coded": image, "coupled": image},
        kinds=kinds,
    )


def blobs():
    """A blob on an empty background, whose place and brightness follow from its parents."""
    dose, glow, width = np.sin(np.outer([1, 2.3, 3.7], np.arange(400.0)))
    rows, columns = np.indices((12, 12)) - 5.5
    squared = rows**2 + (columns - 2 * dose[:, None, None]) ** 2
    image = (160 + 70 * glow)[:, None, None] * np.exp(-squared / (4 + width / 2)[:, None, None])
    frame = pd.DataFrame({"dose": dose, "glow": glow})
    return ew.Dataset(frame, arrays={"image": image.astype(np.float32)})


def swellings():
    """A ball in a volume, which grows with its parent and lies at a place of its own."""
    dose, *place = np.sin(np.outer([1, 2.3, 3.7, 5.9], np.arange(80.0) ** 2))
    offsets = np.indices((16, 16, 16)) - 7.5 - np.transpose(place)[..., None, None, None]
    image = np.exp(-(offsets**2).sum(1) / (20 + dose[:, None, None, None]))
    return ew.Dataset(
        pd.DataFrame({"dose": dose}), arrays={"image": image}, kinds={"image": "volume"}
    )


def batches():
    rng = np.random.default_rng(0)
    invited, drive, batch = rng.normal(size=200), rng.normal(size=200), np.arange(200) % 2
    dose = invited + drive + rng.normal(size=200)
    frame = pd.DataFrame({"invited": invited, "dose": dose, "batch": np.array(["a", "b"])[batch]})
    frame["reading"] = dose + drive + batch + rng.normal(size=200)
    genes = rng.poisson(np.exp(2 + np.outer(invited, [0.5, 0, -0.5])))
    return ew.Dataset(frame, arrays={"genes": genes}, kinds={"genes": "counts"}, condition="batch")


def answers(name, fitted):
    if name == "confounded":
        return fitted.counterfactual(batches()[1:3], {"dose": 0, "batch": "a"})["reading"]
    if name == "counts":
        return fitted.log_prob(batches()[1:3])["genes"].to_numpy()
    if name == "deformed":
        return (
            10 * fitted.counterfactual(swellings()[1:3], {"dose": -1})["image"][:, 5, 4:8].ravel()
        )
    if name == "distilled":
        cases = blobs()[1:3]
        edited = fitted.counterfactual(cases, {"dose": 0, "glow": 0.5})["image"]
        return np.append(edited[:, 4:8] / 20, fitted.abduct(cases)["image"][:, 60:76])
    if name == "latent-images":
        images = blobs()["image"][1:3]
        edited = fitted.counterfactual(images, {"dose": 0})
        return np.append(fitted.encode(images), edited[:, 4:8] / 20)
    cases = every_kind()[1:3]
    if name == "ensemble":
        draws = fitted.counterfactual(cases, {"dose": 0}, draws=3)["amount"].reshape(2, 3)
        return np.append(np.sort(draws), fitted.log_prob(cases))
    if name == "users":
        return fitted.counterfactual(cases, {"dose": 0})["reading"]
    if name == "posterior":
        return np.append(fitted.edge_probabilities(), fitted.edges()[["weight", "low", "high"]])
    if name == "latent":
        return np.append(
            fitted.encode(cases["vector"]), fitted.counterfactual(cases["vector"], {"dose": 0})
        )
    other = fitted.counterfactual(cases, {"dose": 0})
    exact = [
        other[own] for own, kind in fitted.kinds.items() if kind.is_continuous or kind.is_array
    ]
    scalars = [own for own, kind in fitted.kinds.items() if not kind.is_array]
    # Pixels are scaled down, so that one rounded the other way stays within tolerance.
    exact = [values / 2000 if values.dtype == np.uint8 else values for values in exact]
    if "image" in fitted.kinds:
        exact.append(fitted.abduct(cases)["image"][:, :16])
    return np.concatenate([np.ravel(part) for part in (*exact, fitted.log_prob(cases)[scalars])])
