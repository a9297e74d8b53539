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


def answers(name, fitted):
    cases = every_kind()[1:3]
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
