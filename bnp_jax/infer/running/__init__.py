"""Running MCMC chains: device placement, memory estimates, warm-up and draw storage."""
