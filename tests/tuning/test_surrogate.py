from dataclasses import dataclass
from itertools import product

import numpy as np

from stridec.schedules.algorithm import Candidate, ScheduleConfig
from stridec.schedules.cost_model import Cost
from stridec.tuning.search.surrogate import Surrogate, fit_shared_correction


@dataclass(frozen=True)
class MockConfig(ScheduleConfig):
    shape: str
    block: int
    depth: int
    flag: bool


CHOICES = [MockConfig(*fields) for fields in product("ab", "wxyz", (1, 4, 16, 48), (256, 1024, 4096), (False, True))]
COSTS = [1] * len(CHOICES)


def make_search_space(rng, errors):
    """Return a surrogate of sorted random estimates, and true times that differ by `errors` for each feature."""
    estimates = np.sort(rng.uniform(0, 0.3, len(CHOICES)))
    choices = [CHOICES[index] for index in rng.permutation(len(CHOICES))]
    true_times = estimates + [sum(errors.get(feature, 0) for feature in vars(choice).items()) for choice in choices]
    costs = map(Cost, 1000 * np.exp(estimates))
    return Surrogate(list(map(Candidate, choices, costs, strict=True))), true_times - true_times[0]


def test_surrogate_has_lower_regret_than_cost_model_order():
    rng, surrogate_regrets, baseline_regrets = np.random.default_rng(0), [], []
    features = sorted({feature for choice in CHOICES for feature in vars(choice).items()}, key=repr)
    for _ in range(20):
        surrogate, true_times = make_search_space(
            rng, dict(zip(features, rng.normal(0, 0.08, len(features)), strict=True))
        )
        for _ in range(4):
            best = min([0, *surrogate.measured.values()])
            surrogate.measured |= {
                index: true_times[index] for index in surrogate.propose_candidates(4, best, COSTS, set(), [])
            }
        assert len(surrogate.measured) == 16
        surrogate_regrets.append(min([0, *surrogate.measured.values()]) - true_times.min())
        baseline_regrets.append(true_times[:17].min() - true_times.min())
    assert np.mean(surrogate_regrets) < 0.01 < np.mean(baseline_regrets) / 2


def test_measurements_of_other_layers_improve_predictions():
    rng = np.random.default_rng(0)
    *others, (new, true_times) = (make_search_space(rng, {("shape", "z"): -0.2, ("flag", True): 0.2}) for _ in range(8))
    for surrogate, times in others:
        surrogate.measured = dict(enumerate(times[:12]))
    fit_shared_correction([new, *(surrogate for surrogate, _ in others)])
    assert np.std(new.expected - true_times) < np.std(new.estimates - true_times) / 2


def test_each_available_candidate_is_proposed_once():
    surrogate, true_times = make_search_space(np.random.default_rng(0), {})
    surrogate.measured = {1: true_times[1]}
    proposed = surrogate.propose_candidates(1000, 0, COSTS, {2}, [3])
    assert sorted(proposed) == list(range(4, len(CHOICES)))
