"""Sweeps and whole default fits on JAX's default device, beside dynamax. Meant for a GPU.

The sweeps compile concurrently in separate processes, and are then timed one at a time, at the highest
rate of split-merge. The fits run sequentially. The data is generated, unless --corpus is passed.
"""

import argparse
import importlib.util
import multiprocessing
import os
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

import bnp_jax as bnp
from benchmarks import datasets
from benchmarks.harness import format_row, format_table, parse_positive_int
from benchmarks.systems.ours_scale import generate_corpus
from benchmarks.timing import time_call
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.kernels import compute_num_init_components
from bnp_jax.infer.running.executor import ChainExecutor

SMALL_CORPUS_TOKENS, NUM_TIMED_SWEEPS = 436_000, 64


class Case(NamedTuple):
    model: str
    is_text: bool
    num_items: int
    max_components: int | None = None
    num_chains: int = 1


SWEEP_CASES = [
    *(Case(model, True, SMALL_CORPUS_TOKENS, 256) for model in ("HDP", "MNRM", "TNRM")),
    Case("HDP", True, SMALL_CORPUS_TOKENS, 256, num_chains=4),
    *(Case(model, True, 50_000_000, 256) for model in ("HDP", "MNRM", "TNRM")),
    Case("HDP", True, 50_000_000, 1024),
    *(Case("HDPHMM", False, num_steps, 32) for num_steps in (100_000, 1_000_000)),
    *(Case("HDP", False, num_rows, 32) for num_rows in (1000, 1_000_000)),
]
FIT_CASES = [
    Case("HDP", True, SMALL_CORPUS_TOKENS, 256),
    Case("HDP", False, 1_000_000),
    Case("HDPHMM", False, 100_000),
]


def build_problem(case: Case, args: argparse.Namespace) -> tuple[bnp.models.Model, bnp.data.Data]:
    num_items = max(case.num_items // args.shrink, 1000)
    if case.num_items == SMALL_CORPUS_TOKENS and args.corpus:
        _, documents, num_words = datasets.load_corpus(args.corpus)
        data = bnp.Corpus.from_tokens(
            documents, vocabulary=range(num_words), times=np.arange(len(documents)) % 20
        )
    elif case.is_text:
        data = generate_corpus(num_items)
    else:
        data = (bnp.Sequences if case.model == "HDPHMM" else bnp.Groups)(
            datasets.generate_sequences([num_items])
        )
    family = bnp.families.Categorical() if case.is_text else bnp.families.Normal()
    return getattr(bnp, case.model)(family, case.max_components), data


def time_sweep(case: Case, args: argparse.Namespace, lock: Any) -> list[object]:
    model, data = build_problem(case, args)
    executor = ChainExecutor(build_sampler(model, data, "gibbs"))
    keys = [jax.random.key(chain) for chain in range(case.num_chains)]
    states = executor.init_states(
        keys, [compute_num_init_components(model.get_max_components(data))] * case.num_chains
    )
    with lock:
        # The first chunk ends in the range of sweeps where split-merge is most frequent.
        for may_approximate in True, False:
            start_seconds = executor.seconds
            states, _ = executor.run_chunk(
                states, [NUM_TIMED_SWEEPS] * len(states), "benchmark", may_approximate
            )
    milliseconds = 1e3 * (executor.seconds - start_seconds) / NUM_TIMED_SWEEPS
    nanoseconds = 1e6 * milliseconds / data.num_items / case.num_chains
    return [
        case.model,
        type(model.family).__name__,
        data.num_items,
        case.max_components,
        case.num_chains,
        milliseconds,
        nanoseconds,
    ]


def time_dynamax(lengths: list[int], lock: Any) -> list[object]:
    from benchmarks.systems.dynamax import time_hmm_sweep

    with lock:
        result = time_hmm_sweep(datasets.generate_sequences(lengths), "normal", 32, repeats=10, parallel=True)
    milliseconds = result["milliseconds"]
    return [
        "dynamax's state draw",
        "Normal",
        sum(lengths),
        32,
        1,
        milliseconds,
        1e6 * milliseconds / sum(lengths),
    ]


def time_fit(case: Case, args: argparse.Namespace) -> list[object]:
    model, data = build_problem(case, args)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # text data reaches max_components
        fit, seconds = time_call(bnp.sample, model, data, progress_bar=False)
    num_sweeps = fit.run.settings.num_warmup + fit.run.num_draws
    stages = [seconds, fit.seconds["first_sweep"], fit.seconds["sampling"]]
    sizeable = "/".join(f"{count:g}" for count in np.median(fit.trace["num_sizeable"], 1))
    return [case.model, type(model.family).__name__, data.num_items, num_sweeps, *stages, sizeable]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=["sweeps", "fits"], default=["sweeps", "fits"])
    parser.add_argument(
        "--corpus", type=datasets.parse_corpus_directory, help="replaces the small generated corpus"
    )
    parser.add_argument(
        "--shrink", type=parse_positive_int, default=1, help="divides the size of the generated data"
    )
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # so that the processes can share the device
    if "sweeps" in args.parts:
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, context.Pool(min(os.cpu_count(), 14), maxtasksperchild=1) as pool:
            lock = manager.Lock()
            jobs = [pool.apply_async(time_sweep, (case, args, lock)) for case in SWEEP_CASES]
            if importlib.util.find_spec("dynamax"):
                shapes = [100_000 // args.shrink], [10_000 // args.shrink] * 100
                jobs += [pool.apply_async(time_dynamax, (lengths, lock)) for lengths in shapes]
            else:
                print("dynamax is not installed, so it is left out")
            print(
                format_table(["Model", "Family", "Items", "Slots", "Chains", "ms a sweep", "ns an item"], [])
            )
            for job in jobs:
                print(format_row(job.get()), flush=True)
    if "fits" in args.parts:
        header = [
            "Model",
            "Family",
            "Items",
            "Sweeps",
            "Fit s",
            "First sweep s",
            "Sweeps s",
            "Sizeable components",
        ]
        print("\n" + format_table(header, []))
        for case in FIT_CASES:
            print(format_row(time_fit(case, args)), flush=True)
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
