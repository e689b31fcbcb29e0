"""Adds up the micro-batches of one step."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from perfd.integrations._staging import Staged, total
from perfd.integrations._torch.estimates import Flops
from perfd.integrations._torch.formula import Parts
from perfd.integrations._torch.inputs import Tokens
from perfd.integrations._torch.subjects import Subject

_MOST_PARTS = 4096  # a loop without steps must not fill the device's memory


class StepCounts:
    """`parts` have the tokens, and also the FLOPs if those come from a formula."""

    flops: float | None = 0  # from the meter
    recompute_flops: float = 0
    micro_batches = 0
    has_calls = False

    def __init__(self) -> None:
        self.parts: Parts = []
        self.rows: dict[Subject | None, int] = {}  # None stands for the loader
        self.readers: set[Subject | None] = set()  # those whose tokens are in `parts`

    def extend(self, later: "StepCounts") -> "StepCounts":
        self.has_calls |= later.has_calls
        flops = None if later.flops is None else Flops(later.flops, later.recompute_flops)
        self.add_flops(flops, later.micro_batches)
        self.parts += later.parts
        self.readers |= later.readers
        for subject, rows in later.rows.items():
            self.rows[subject] = self.rows.get(subject, 0) + rows
        return self

    def add_flops(self, flops: Flops | None, micro_batches: int = 1) -> None:
        self.micro_batches += micro_batches
        if flops is None or self.flops is None:
            self.flops = None
        else:
            self.flops += flops.model
            self.recompute_flops += flops.recompute

    def add_parts(self, parts: Parts, reader: Subject | None = None) -> None:
        if parts:
            self.parts += parts
            self.readers.add(reader)
        if len(self.parts) > _MOST_PARTS:
            known: Any = total([{} if isinstance(each, Staged) else each for each in self.parts])
            self.parts = [known]

    def add_inputs(self, calls: Sequence[tuple[Subject, int, Tokens | None]]) -> None:
        """Add the samples and the tokens of a micro-batch's calls."""
        readers: dict[int, Subject] = {}
        tables: list[Any] = [(s, t.counts) for s, _, t in calls if s.is_table and t]
        # Where a loop calls the layers itself, the other tables are of positions or of labels.
        table = max(tables, key=lambda each: each[1]["tokens"])[0] if tables else None
        for subject, rows, tokens in calls:
            if subject.is_table and subject is not table:
                continue
            if rows:
                self.rows[subject] = self.rows.get(subject, 0) + rows
            if tokens and readers.setdefault(tokens.source, subject) is subject:
                self.add_parts([tokens.counts], subject)

    def samples(self, earlier: "dict[Subject | None, int]") -> int:
        """Return the rows of the module that gets the fewest. A GAN's critic gets each thrice."""
        if len(self.rows) == 1 and earlier.keys() <= self.rows.keys():
            return next(iter(self.rows.values()))
        both = Counter(earlier) + Counter(self.rows)
        return self.rows.get(min(both, key=both.__getitem__), 0) if both else 0
