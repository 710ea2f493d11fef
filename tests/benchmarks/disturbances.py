"""Steps that go on while something happens to their fleet."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from floors import median_ms

STEPS_AFTER = 10


def steps_during(event, step, device):
    """Returns the time of each step, until some have followed the event, and the event's result."""
    times = []
    with ThreadPoolExecutor(1) as pool:
        happening = pool.submit(event)
        for number in itertools.count():
            times.append(median_ms(lambda _, number=number: step(number), device, 1))
            if happening.done():
                break
    times += [median_ms(step, device, 1) for _ in range(STEPS_AFTER)]
    return times, happening.result()
