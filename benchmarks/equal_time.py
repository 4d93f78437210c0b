"""Held-out perplexity of a default fit at 256 slots, against tomotopy's 256-topic LDA at equal time.

Our time runs from the call to `sample` until `fit.score` returns, compilation included. tomotopy then trains
for that long on the same cores, and is scored on the same halves of the same documents.
"""

import numpy as np

from benchmarks import datasets
from benchmarks.harness import Benchmark, build_parser, format_table

MAX_COMPONENTS = 256


def main() -> None:
    parser = build_parser(__doc__, ["ours", "tomotopy-lda"])
    parser.add_argument(
        "directory", nargs="?", type=datasets.parse_corpus_directory, help="as in benchmarks.topics"
    )
    parser.set_defaults(cores=2)
    benchmark = Benchmark("equal_time", parser)
    name, documents, num_words = datasets.load_corpus(benchmark.args.directory)
    train, test = datasets.split_train_test(documents)
    test = [words[: len(words) // 2 * 2] for words in test]
    options, results = {"num_words": num_words, "slots": MAX_COMPONENTS}, {}
    if our_result := benchmark.run_task(
        "ours", "score_default_fit", {"train": train, "test": test}, **options
    ):
        data = {"train": train, "test": [np.array(words, int) for words in our_result.pop("halved")]}
        peer_result = benchmark.run_task(
            "tomotopy-lda", "score_timed_fit", data, seconds=our_result["seconds"], **options
        )
        results = {"ours": our_result} | ({"tomotopy-lda": peer_result} if peer_result else {})
    rows = [
        [label, *map(result.get, ("sweeps", "seconds", "perplexity"))] for label, result in results.items()
    ]
    benchmark.write_report([name, format_table(["System", "Sweeps", "Seconds", "Perplexity"], rows)], results)


if __name__ == "__main__":
    main()
