"""scikit-learn's variational Dirichlet process mixture, with its default priors and as many slots as ours."""

import numpy as np
from scipy import special, stats
from sklearn.mixture import BayesianGaussianMixture

from benchmarks.datasets import Ragged
from benchmarks.harness import Result
from benchmarks.timing import time_call


def measure_density(train: Ragged, test: Ragged, seeds: int) -> Result:
    """Score the mixture of the fitted parameters, because scikit-learn's `score` is only a lower bound."""
    fits = []
    for seed in range(seeds):
        model, seconds = time_call(
            BayesianGaussianMixture(n_components=32, max_iter=2000, random_state=seed).fit, *train
        )
        log_densities = [
            stats.multivariate_normal(*parameters).logpdf(*test)
            for parameters in zip(model.means_, model.covariances_, strict=True)
        ]
        score = special.logsumexp(np.transpose(log_densities), 1, model.weights_).mean()
        fits.append((seconds, score, (model.weights_ > 0.01).sum()))
    return {"fits": fits}
