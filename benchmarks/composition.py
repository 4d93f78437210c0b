"""A regression with HDP random effects: Gibbs with NUTS against NUTS alone, and a step's cost against rows.

python -m benchmarks.composition [--rows 10000] [--draws 500] [--nuts-draws 200]
"""

import argparse
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS

import bnp_jax as bnp

NUM_SITES, MAX_COMPONENTS, COEFFICIENTS = 30, 20, np.array([1.0, -0.5, 0.25])


def regression_model(x, site, y):
    beta = numpyro.sample("beta", dist.Normal().expand([x.shape[1]]).to_event())
    noise = numpyro.sample("noise", dist.HalfNormal())
    effects = numpyro.sample("effects", dist.Normal(0, 3).expand([MAX_COMPONENTS]).to_event())
    _, site_log_weights = bnp.blocks.hdp("w", dist.Gamma(2, 1), dist.Gamma(2, 1), NUM_SITES, MAX_COMPONENTS)
    bnp.blocks.mixture(
        "y", site_log_weights, lambda k: dist.Normal(x @ beta + effects[k], noise), group=site, obs=y
    )


def generate_data(num_rows):
    """Generate `num_rows` rows with four random effects, which each site mixes with its own weights."""
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=(num_rows, len(COEFFICIENTS))), rng.integers(NUM_SITES, size=num_rows)
    weights = rng.dirichlet(2 * np.array([0.4, 0.3, 0.2, 0.1]), NUM_SITES)
    labels = rng.multinomial(1, weights[site]).argmax(1)
    y = x @ COEFFICIENTS + np.array([-1.0, 1.0, -3.5, 4.0])[labels] + 0.5 * rng.normal(size=num_rows)
    return jax.device_put((x, site, y))


def measure_kernel(kernel, data, num_draws, seed=0):
    """Return the metrics of `num_draws` steps after `num_draws` warm-up steps, excluding compilation."""

    state = kernel.init(jax.random.key(seed), num_draws, None, data, {})
    state = jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, jax.numpy.result_type(leaf)), state)
    # One call a step: on one core, XLA frees some of a gradient's scratch memory only when the call returns.
    step = jax.jit(lambda state, data: kernel.sample(state, data, {})).lower(state, data).compile()
    seconds = []
    for _ in range(2):
        start_time, records = time.perf_counter(), []
        for _ in range(num_draws):
            state = jax.block_until_ready(step(state, data))
            records.append((state.z["beta"], state.num_steps, state.diverging))
        seconds.append(time.perf_counter() - start_time)
    beta, gradients, diverging = (np.array(column) for column in zip(*records, strict=True))
    ess = effective_sample_size(np.asarray(beta)[None]).min()
    return {
        "warm-up s": seconds[0],
        "ms/step": 1e3 * seconds[1] / num_draws,
        "gradients/step": gradients.mean(),
        "divergences": diverging.sum(),
        "least ESS": ess,
        "ESS/s": ess / seconds[1],
        "largest error": np.abs(beta.mean(0) - COEFFICIENTS).max(),
    }


def print_metrics(label, metrics):
    print(f"{label}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()), flush=True)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--draws", type=int, default=500, help="and as many steps of warm-up")
    parser.add_argument("--nuts-draws", type=int, default=200, help="the same for NUTS alone")
    args = parser.parse_args()

    gibbs = {
        num_rows: print_metrics(
            f"Gibbs with NUTS, {num_rows:,} rows",
            measure_kernel(bnp.infer.GibbsWithNUTS(regression_model), generate_data(num_rows), args.draws),
        )
        for num_rows in (args.rows // 4, args.rows, args.rows * 4)
    }
    slope = np.polyfit(np.log(list(gibbs)), np.log([metrics["ms/step"] for metrics in gibbs.values()]), 1)[0]
    print(f"A step costs rows ** {slope:.2f}")
    nuts = print_metrics(
        f"NUTS alone, {args.rows:,} rows",
        measure_kernel(NUTS(regression_model), generate_data(args.rows), args.nuts_draws),
    )
    print(f"ESS per second, ours over NUTS alone: {gibbs[args.rows]['ESS/s'] / nuts['ESS/s']:.1f}")


if __name__ == "__main__":
    main()
