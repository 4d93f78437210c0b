"""Speed and quality of bnp_jax beside its peers. Run one with `python -m benchmarks.NAME`."""
