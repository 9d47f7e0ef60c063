import numpy as np
import pytest

from lodflow.errors import SizeError
from lodflow_jax import buckets


def test_buckets_are_geometric_and_hold_their_size():
    found = [buckets.bucket(size) for size in range(5000)]
    assert sorted(set(found))[:7] == [8, 12, 16, 24, 32, 48, 64]
    assert all(size <= padded_size <= max(8, 1.5 * size) for size, padded_size in enumerate(found))


def test_independent_sizes_share_a_few_extents_and_never_waste_more_than_half():
    rng, compiled = np.random.default_rng(0), []
    for _ in range(2000):
        sizes = rng.integers([700, 40, 100, 10], [1300, 70, 180, 30]).tolist()
        padded_sizes = buckets.best_fit(compiled, sizes)
        if padded_sizes is None:
            compiled.append(padded_sizes := buckets.next_padded_sizes(compiled, sizes))
        assert all(
            size <= e <= max(24, 2 * size) for size, e in zip(sizes, padded_sizes, strict=True)
        )
    assert len(compiled) <= 16  # of 3 * 3 * 2 * 4 combinations


def test_one_huge_batch_does_not_slow_the_later_ones():
    assert buckets.best_fit([(16384,)], [100]) is None
    assert buckets.next_padded_sizes([(16384,)], [100]) == (128,)


def test_a_size_beyond_the_int32_tables_is_refused():
    assert buckets.bucket(buckets.MAX_SIZE) < 2**31
    with pytest.raises(SizeError, match=str(2**31)):
        buckets.bucket(2**31)
