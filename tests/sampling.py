"""The fixed sample of a sweep that CI runs: cases that hold every pair of options between them."""

import itertools


def covering(cases):
    """The indices of few `cases`, each a tuple of choices, in which every pair of theirs occurs."""
    pairs = [{*itertools.combinations(enumerate(case), min(2, len(case)))} for case in cases]
    missing, chosen = set().union(*pairs), []
    while missing:
        chosen.append(max(range(len(cases)), key=lambda i: len(pairs[i] & missing)))
        missing -= pairs[chosen[-1]]
    return sorted(chosen)
