"""What a job has done, by the test's own record and by torchtitan's formula."""

import json

from tests.trainers.titan.data import documents_in, without_padding


def records(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def rows_in(folder):
    """Ranks that split a model read the same rows, which count once."""
    replicas = {rank["replica"]: rank["rows"] for rank in records(folder)}
    return [row for rows in replicas.values() for row in rows]


def lengths_in(folder):
    """torchtitan 0.2 does not pad, and its documents keep their EOS."""
    has_padding = records(folder)[0]["version"] != "0.2"
    rows = map(without_padding, rows_in(folder)) if has_padding else rows_in(folder)
    return [length for row in rows for length in documents_in(row)]


def formula_in(folder):
    """Return torchtitan's FLOPs of a token: those of the weights, and those for each key."""
    weights, with_one_key = records(folder)[0]["flops_per_token"]
    return weights, with_one_key - weights


def flops_of(folder, lengths, attention):
    """torchtitan charges each pair in a document. A causal mask leaves half of them."""
    weights, key = formula_in(folder)
    share = 0.5 if attention == "causal" else 1
    return sum(length * (weights + share * key * length) for length in lengths)


def bubble_in(folder):
    """Return the share of the time after step 1 in which a stage waits for the other stages.

    A stage that has finished its schedule waits for the last one, to clip the gradients.
    """
    ranks, idle = records(folder), 0
    for stages in list(zip(*(rank["schedules"] for rank in ranks), strict=True))[1:]:
        end = max(stage["end"] for stage in stages)
        idle += sum(end - stage["start"] - stage["busy"] for stage in stages)
    return idle / sum(rank["step_ends"][-1] - rank["step_ends"][0] for rank in ranks)
