"""The sweep as a block of `numpyro.infer.Gibbs`, beside NUTS, for models that users write."""
