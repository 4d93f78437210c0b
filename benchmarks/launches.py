"""Kernel launches and host waits in one GPU sweep, for every model, family and kernel. No GPU is needed.

With JAX's CUDA plugin installed, and JAX_PLATFORMS=cpu if there is no GPU, the counts are of the program that
XLA compiles for an H100. With --traced they are of the traced program, and the launches are an estimate.
"""

import argparse
import functools
import sys
from itertools import product

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import bnp_jax as bnp
from benchmarks.harness import format_row, format_table, parse_positive_int
from benchmarks.launch_counts import GPU_TARGET, SweepCost, count_compiled, count_traced
from bnp_jax.core import targets
from bnp_jax.infer import builder
from bnp_jax.infer.running import memory
from bnp_jax.infer.sampler import Sampler

MAX_HOST_WAITS = 30
GROUP_LENGTH, NUM_PERIODS, NUM_WORDS, NUM_CHANNELS = 200, 20, 20_000, 4
# Measured one at a time on an H100: a launch, a scattered addition, and a token's draw by number of topics.
LAUNCH_NS, SCATTER_NS, TOKEN_DRAW_NS = 1200, 0.028, ([256, 1024], [0.25, 0.74])
# Assumed. Every byte written is also read once.
HOST_WAIT_NS, BYTES_PER_NS, GAMMA_NS, SCATTERS_PER_ITEM = 15_000, 2500, 0.05, 4


class GammaFamily(bnp.families.Custom):
    def parameters(self):
        return {"log_shape": dist.Normal(), "log_rate": dist.Normal()}

    def distribution(self, log_shape, log_rate):
        return dist.Gamma(jnp.exp(log_shape), jnp.exp(log_rate))


FAMILIES = {
    "Categorical": bnp.families.Categorical(),
    "Normal": bnp.families.Normal(),
    "diagonal": bnp.families.Normal("diagonal"),
    "Poisson": bnp.families.Poisson(),
    "Custom": GammaFamily(),
    "AutoRegressive": bnp.families.AutoRegressive(),
}
MODELS = {name: getattr(bnp, name) for name in ("HDP", "MNRM", "TNRM", "HDPHMM")}
MODELS |= {f"TNRM-{layer}": functools.partial(bnp.TNRM, layer=layer) for layer in ("flat", "ngg")}
CASES = [
    (model, family)
    for model, family in product(MODELS, FAMILIES)
    if (family != "AutoRegressive" or model == "HDPHMM")
    and ("-" not in model or family in ("Categorical", "Normal"))
]


def get_max_launches(model: str) -> int:
    """Return the maximum number of kernel launches in a sweep of `model`."""
    return 2000 if model == "HDPHMM" else 600


@functools.lru_cache(maxsize=1)
def generate_data(is_sequence: bool, is_text: bool, num_items: int) -> bnp.data.Data:
    """Generate data with `num_items` items. Its values do not affect the program."""
    num_groups = num_items // GROUP_LENGTH
    values = np.arange(num_groups * GROUP_LENGTH, dtype=np.int32).reshape(num_groups, -1)
    if is_sequence:
        return bnp.Sequences(list((values % 50 + 1)[..., None].repeat(1 if is_text else NUM_CHANNELS, 2)))
    times = np.arange(num_groups) % NUM_PERIODS
    if is_text:
        return bnp.Corpus.from_tokens(values % NUM_WORDS, vocabulary=range(NUM_WORDS), times=times)
    return bnp.Groups(list((values % 50 + 1)[..., None].repeat(NUM_CHANNELS, 2)), times=times)


def build_sampler(
    model: str, family: str, kernel: str, num_items: int, max_components: int | None = None
) -> Sampler:
    """Build a sampler for the GPU. `max_components` defaults to 256 for a corpus, and 32 otherwise."""
    data = generate_data(model == "HDPHMM", family == "Categorical", num_items)
    max_components = max_components or (256 if isinstance(data, bnp.Corpus) else 32)
    with targets.use_target(GPU_TARGET):
        return builder.build_sampler(MODELS[model](FAMILIES[family], max_components), data, kernel)


def estimate_milliseconds(cost: SweepCost, sampler: Sampler, num_items: int, num_chains: int) -> float:
    """Estimate the time of an exact sweep on an H100 from `cost`. This is a model, not a measurement."""
    nanoseconds = (
        LAUNCH_NS * cost.launches + HOST_WAIT_NS * cost.host_waits + 2 * cost.written_bytes / BYTES_PER_NS
    )
    assignment_sampler, per_chain = sampler.assignment_sampler, SCATTERS_PER_ITEM * SCATTER_NS * num_items
    if assignment_sampler.is_collapsed:
        per_chain += np.interp(assignment_sampler.max_components, *TOKEN_DRAW_NS) * num_items
        per_chain += (
            GAMMA_NS
            * assignment_sampler.max_components
            * (assignment_sampler.emission.num_words + assignment_sampler.num_sources)
        )
    return (nanoseconds + num_chains * per_chain) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    parser.add_argument(
        "--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="default: all"
    )
    parser.add_argument("--kernels", nargs="+", choices=["gibbs", "slice"], default=["gibbs", "slice"])
    parser.add_argument("--items", nargs="+", type=parse_positive_int, default=[100_000, 50_000_000])
    parser.add_argument("--chains", nargs="+", type=parse_positive_int, default=[1, 4])
    parser.add_argument(
        "--slots", type=parse_positive_int, help="default: 256 for a corpus, and 32 otherwise"
    )
    parser.add_argument("--traced", action="store_true", help="count without XLA's GPU compiler")
    args = parser.parse_args()
    count_sweep = count_traced if args.traced else count_compiled
    header = ["Model", "Family", "Kernel", "Items", "Chains", "Launches", "Host waits"]
    header += [] if args.traced else ["Largest array / items", "Device MB", "Estimate MB", "Modelled ms"]
    print(format_table(header, []))
    num_over_budget = 0
    cases = [case for case in CASES if case[0] in args.models and case[1] in args.families]
    for num_items, (model, family), kernel in product(args.items, cases, args.kernels):
        sampler = build_sampler(model, family, kernel, num_items, args.slots)
        for num_chains in args.chains:
            cost = count_sweep(sampler, num_chains)
            num_over_budget += cost.launches > get_max_launches(model) or cost.host_waits > MAX_HOST_WAITS
            row = [model, family, kernel, num_items, num_chains, cost.launches, cost.host_waits]
            if not args.traced:
                with targets.use_target(GPU_TARGET):
                    expected_bytes = memory.estimate_memory(sampler, num_items, num_chains, [()]).device
                row += [
                    cost.largest_array / num_items / num_chains,
                    cost.device_bytes / 1e6,
                    expected_bytes / 1e6,
                ]
                row += [estimate_milliseconds(cost, sampler, num_items, num_chains)]
            print(format_row(row), flush=True)
    if num_over_budget:
        sys.exit(f"{num_over_budget} case(s) exceed the budget")


if __name__ == "__main__":
    main()
