"""Samples the cross product of a test's parameters. `--every-case` runs the whole of it.

Every test function runs on each device, with every value of each parameter at least once. Rows that
are parametrised together count as one value. The choice depends only on the tests' names, so it
repeats, and differs from one function to the next.
"""

import hashlib
from collections import defaultdict


def values_of(item):
    """A key for each value that this case covers."""
    if not hasattr(item, "callspec"):
        return {None}
    params = item.callspec.params
    columns = {name: (name,) for name in params}
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = tuple(names.replace(",", " ").split() if isinstance(names, str) else names)
        columns |= dict.fromkeys(names, names)
    # By identity, since tensors and dicts cannot be compared or hashed.
    return {(names, *(id(params[name]) for name in names)) for names in columns.values()}


def cover(cases):
    """Few cases that have all values between them: each next one adds as many as any can."""
    shuffled = sorted(cases, key=lambda item: hashlib.sha256(item.name.encode()).digest())
    new_values = {item: values_of(item) for item in shuffled}
    while new_values:
        best = max(new_values, key=lambda item: len(new_values[item]))
        yield best
        covered = new_values[best]
        new_values = {item: left for item, own in new_values.items() if (left := own - covered)}


def sample(items):
    """The chosen items, as a set."""
    functions, chosen = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("every_case"):
            chosen.add(item)
        else:
            on_cuda = item.get_closest_marker("cuda") is not None
            functions[item.nodeid.partition("[")[0], on_cuda].append(item)
    return chosen.union(*map(cover, functions.values()))
