"""The invented cluster: its nodes, its clock, and where its ranks' snapshots go."""

import random
from collections.abc import Callable

from perfd.protocol import Ending, Snapshot
from perfd.simulation.hardware import A100, H100, Node
from perfd.simulation.timeline import Timeline

Message = Snapshot | Ending
# Every daemon refuses this, because its rank is not below its world size.
INVALID = Snapshot(run="simulated-invalid", client_id="invalid", sequence=0, age_seconds=0, rank=1)


class Cluster:
    """`size` nodes of H100s for one large run, and one of A100s that small runs share."""

    def __init__(self, size: int, interval_seconds: float, *, central: bool) -> None:
        self.timeline = Timeline()
        self.interval_seconds = interval_seconds  # between snapshots, and between GPU readings
        self.noise = random.Random(0)
        self.large = [Node(f"node-{n}", n, H100) for n in range(1, size + 1)]
        self.shared = Node(f"node-{size + 1}", size + 1, A100)
        self.nodes = [*self.large, self.shared]  # each has a daemon while it is up
        self._central = Node("central", 0, H100, gpus=0) if central else None
        if self._central:
            self.nodes.append(self._central)
        # Takes a message to that node's daemon. Until it is set, nobody listens.
        self.deliver: Callable[[Node, Message], None] = lambda node, message: None
        self.timeline.every(interval_seconds, self._measure)

    def send(self, origin: Node, message: Message) -> None:
        self.deliver(self._central or origin, message)

    def _measure(self) -> bool:
        for node in self.nodes:
            node.measure(self.interval_seconds, self.noise)
        return True
