"""From a score to graphs: exact sums, MCMC, and the search that starts the chains."""
