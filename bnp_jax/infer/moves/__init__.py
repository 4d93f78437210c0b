"""MCMC moves that split and merge whole components."""
