import math

import pytest
import torch

from tuner.operations.dropout import kept

HEADS, ROWS, KEYS = 8, 256, 512


def mask(probability, seed):
    heads, rows = torch.arange(HEADS)[:, None, None], torch.arange(ROWS)[:, None]
    return kept(probability, torch.tensor(seed), heads, rows, torch.arange(KEYS))


def standardised(probability, seed):
    return (mask(probability, seed).double() - (1 - probability)) / math.sqrt(
        probability * (1 - probability)
    )


def assert_like_noise(sums, terms):
    """Each is a sum of `terms` values of mean 0 and variance 1, which should be independent."""
    scores = sums.flatten() / math.sqrt(terms)
    assert abs(scores.mean()) < 5 / math.sqrt(len(scores))
    assert abs(scores.var() - 1) < 5 * math.sqrt(2 / len(scores))


@pytest.mark.parametrize("seed", [0, 1, 2**63 - 1])
@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_rows_keys_and_their_neighbours_are_dropped_independently(probability, seed):
    noise = standardised(probability, seed)
    assert_like_noise(noise.sum(2), KEYS)
    assert_like_noise(noise.sum(1), ROWS)
    for axis in range(3):
        assert_like_noise((noise * noise.roll(1, axis)).sum(2), KEYS)
    # The words of a square's corners are related, which must not show in the mask.
    pairs = noise * noise.roll(1, 1)
    assert_like_noise((pairs * pairs.roll(1, 2)).sum(2), KEYS)


@pytest.mark.parametrize("other", [8, 7 + 2**32])
def test_either_half_of_the_seed_changes_the_whole_mask(other):
    assert_like_noise((standardised(0.5, 7) * standardised(0.5, other)).sum(2), KEYS)


def test_a_probability_of_0_keeps_everything():
    assert mask(0.0, 3).all()
