"""bnp_jax on generated data of any size, on whatever devices JAX has."""

import warnings

import jax
import numpy as np

import bnp_jax as bnp
from benchmarks import datasets
from benchmarks.harness import Result
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.running import memory
from bnp_jax.infer.running.placement import partition_devices

NUM_WORDS, NUM_TOPICS, DOCUMENT_LENGTH, NUM_PERIODS = 20_000, 100, 200, 20


def generate_corpus(num_tokens: int) -> bnp.Corpus:
    """Generate dated documents of four topics each. A topic is Zipf-like, with its own word id offset."""
    rng, num_documents = np.random.default_rng(0), num_tokens // DOCUMENT_LENGTH
    words = (NUM_WORDS ** rng.random((num_documents, 4, DOCUMENT_LENGTH // 4), np.float32)).astype(np.int32)
    words += NUM_WORDS // NUM_TOPICS * rng.integers(NUM_TOPICS, size=(num_documents, 4, 1), dtype=np.int32)
    words %= NUM_WORDS
    times = np.arange(num_documents) % NUM_PERIODS
    return bnp.Corpus.from_tokens(words.reshape(num_documents, -1), vocabulary=range(NUM_WORDS), times=times)


def measure_throughput(
    model: str, items: int, slots: int, sweeps: int, chains: int = 1, devices: int = 1
) -> Result:
    """Return the nanoseconds per item, sweep and chain, and the library's memory estimate."""
    if devices > 1:
        jax.config.update("jax_num_cpu_devices", devices)
    if model == "HDPHMM":
        data = bnp.Sequences(datasets.generate_sequences([10_000] * (items // 10_000)))
    else:
        data = generate_corpus(items)
    family = bnp.families.Normal() if model == "HDPHMM" else bnp.families.Categorical()
    model_instance = getattr(bnp, model)(family, slots)
    run_options = {"num_warmup": sweeps - 2, "num_samples": 2, "num_chains": chains}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # short runs use every slot
        seconds = bnp.sample(model_instance, data, devices=devices, progress_bar=False, **run_options).seconds
    device_groups = partition_devices(devices, chains)
    memory_estimate = memory.estimate_memory(
        build_sampler(model_instance, data, "gibbs", num_shards=len(device_groups[0])),
        items,
        chains,
        device_groups,
    )
    return {
        "nanoseconds": 1e9 * seconds["sampling"] / (items * sweeps * chains),
        "first_sweep": seconds["first_sweep"],
        "expected_megabytes": memory.compute_cpu_bytes(memory_estimate, device_groups) / 1e6,
    }
