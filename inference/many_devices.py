"""One chain of a topic model, with its corpus sharded over the devices of one or several processes.

    python inference/many_devices.py --cpu-devices 2        # the cores of one machine
    python inference/many_devices.py --coordinator HOST:PORT --processes 4 --process 0   # and 1, 2, 3

Run the same command again to resume from the checkpoint, on these devices or on others.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import bnp_jax as bnp


def generate_corpus(num_documents: int) -> bnp.Corpus:
    """Generate documents of 80 tokens from 5 topics. Every process must have the same data."""
    rng, topics = np.random.default_rng(0), np.kron(np.eye(5), np.full(20, 0.05))
    return bnp.Corpus.from_counts(rng.multinomial(80, rng.dirichlet(np.full(5, 0.3), num_documents) @ topics))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu-devices", type=int, help="use this many CPU cores as devices")
    parser.add_argument("--coordinator", help="the address of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    parser.add_argument("--checkpoint", type=Path, default=Path("topics.nc"), help="a path that all can read")
    parser.add_argument("--quick", action="store_true", help="a small corpus, saved very often")
    args = parser.parse_args()

    if args.cpu_devices:
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:  # without the bind address, the coordinator would listen on every interface
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process,
            coordinator_bind_address=args.coordinator,
            heartbeat_timeout_seconds=20,
        )

    options = {"devices": jax.devices(), "checkpoint_seconds": 0.1 if args.quick else 60}
    options["progress_bar"] = jax.process_index() == 0
    if args.checkpoint.exists():
        fit = bnp.resume(args.checkpoint, **options)
    else:
        model, data = bnp.HDP(bnp.families.Categorical(), 32), generate_corpus(200 if args.quick else 20_000)
        run_lengths = {"num_warmup": 150, "num_samples": 50} if args.quick else {}
        fit = bnp.sample(model, data, num_chains=1, checkpoint=args.checkpoint, **run_lengths, **options)
    if jax.process_index() == 0:
        print(fit.top_words(5).head(5))


if __name__ == "__main__":
    main()
