"""From observations to estimates of the latent variables behind them."""
