"""Growth of the masking time on text that repeats one fragment. For ten times the text, 10 is linear and 100 quadratic.

python -m benchmarks.masking
"""

import time

from spurious.transcripts.masking import mask_excerpt

FRAGMENTS = (
    *("key", "key=", "key:", "key/", "KEY=a", "password=(", "password='", 'key \\"', "<key>a", "ENV key "),
    *("Cookie: a=", "a://b:", "a@", "1 ", "mysql "),
)


def measure_seconds(fragment, length):
    started_at = time.process_time()
    mask_excerpt(fragment * (length // len(fragment)))
    return time.process_time() - started_at


if __name__ == "__main__":
    measure_seconds("key", 100)  # The first call compiles Kingfisher's rules.
    for fragment in FRAGMENTS:
        short_seconds, long_seconds = (measure_seconds(fragment, length) for length in (10_000, 100_000))
        print(f"{fragment!r}: {long_seconds:.3f} s for 100 kB, {long_seconds / short_seconds:.1f} times that of 10 kB")
