"""Questions about effects, mediation, causation and blame, over the one counterfactual loop."""
