"""Read the report of some seeds. For each fault that never struck, run seeds that lean on it until it does.

Which rare faults a short range of seeds misses changes with any change to the code.
"""

import json
import sys
from collections import Counter
from itertools import count, islice

from fluxlite.sim.cluster.scenario import Options
from fluxlite.sim.features.registry import FEATURES
from fluxlite.sim.seeds import check_seed, focus_of

MOST_SEEDS = 100  # For one feature.

struck = Counter(json.load(sys.stdin)["faults"])
for feature in FEATURES:
    names = [*(fault.name for fault in feature.faults()), *feature.chances, *feature.counted]
    seeds = islice((seed for seed in count(201) if focus_of(seed) is feature), MOST_SEEDS)
    while never := [name for name in names if struck[name] <= 0]:
        if (seed := next(seeds, None)) is None:
            sys.exit(f"these faults never strike: {', '.join(never)}")
        result = check_seed(seed, Options())
        if result.violation is not None:
            sys.exit(f"seed {seed} breaks {result.violation}")
        struck.update(result.injected)
