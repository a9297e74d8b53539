"""From observations to estimates of the hidden variables behind them."""
