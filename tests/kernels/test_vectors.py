import random

from pallasbench.kernels._vectors import aligned_vector, cover


def test_spans_cover_each_element_and_stay_aligned_and_inside():
    rng = random.Random(0)
    for stop in [*range(128, 2200), *(rng.randrange(2200, 40_000) for _ in range(500))]:
        start = rng.randrange(stop // 1024 + 1) * 1024
        position = start
        for span in cover(start, stop, aligned_vector("bfloat16", stop)):
            assert 0 <= span.start <= position < span.start + span.size
            assert span.start % span.vector == 0
            assert span.size % (128 * span.vector) == 0
            position = span.start + span.size
        assert position == stop
