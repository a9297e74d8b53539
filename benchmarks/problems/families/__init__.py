"""Seeded generators of whole problems with known answers.

Each family is a module with these names:

- `MENU`, the traits that its problems can have;
- `draw(seed, wanted)`, a problem, whose `traits` include the wanted ones;
- `score(problem, time_limit)`, which asks Elsewise and a simple baseline, and gives a dict of
  numbers. The larger its "badness", the worse the answer;
- `figures(scores)`, which sums up a DataFrame of such dicts.
"""

from problems.families import discovery, effects, hidden_causes, images, latent

FAMILIES = {
    "effects": effects,
    "hidden-causes": hidden_causes,
    "discovery": discovery,
    "latent": latent,
    "images": images,
}
