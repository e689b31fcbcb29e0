"""An invented training job, whose ranks each report to a real recorder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfd.client._device import Device
from perfd.client._identity import Identity
from perfd.client._launchers import Place
from perfd.client._options import Options
from perfd.client._recorder import Recorder
from perfd.protocol import Status
from perfd.simulation.cluster import Cluster
from perfd.simulation.hardware import HOLDING, HOT_CLOCK_RATIO, IDLE, WAITING, Card, Load, Node

_STARTUP_SECONDS = 5.0
_JITTER = 0.01  # of the step time


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What each rank does in a step while all is well."""

    mfu_ratio: float
    step_seconds: float
    tokens: int
    padding_tokens: int = 0
    utilization_ratio: float = 0.98


class Job:
    """One rank on each of `cards`, all in step."""

    def __init__(
        self,
        cluster: Cluster,
        name: str,
        cards: Sequence[Card],
        recipe: Recipe,
        options: Options | None = None,
    ) -> None:
        self._cluster = cluster
        self._name = f"simulated-{name}"
        self._cards = cards
        self._recipe = recipe
        self._options = replace(
            options or Options(), interval=cluster.interval_seconds, simulated=True
        )
        self._ranks: dict[Card, Recorder] = {}
        self._step = self._saved_step = 0
        self._interruptions = 0  # each cancels the step that is under way

    def start(self) -> None:
        """Launch new processes, which go on from the latest save."""
        self._step = self._saved_step
        for rank, card in enumerate(self._cards):
            self._launch(rank, card)
        self._interrupt(HOLDING)
        self._cluster.timeline.after(_STARTUP_SECONDS, self.resume)

    def hang(self) -> None:
        self._interrupt(WAITING)

    def resume(self) -> None:
        recipe = self._recipe
        power = min(0.35 + 1.3 * recipe.mfu_ratio, 0.95)
        self._interrupt(Load(recipe.utilization_ratio, power, HOLDING.memory))
        self._begin_step()

    def save(self, seconds: float) -> None:
        """A pause that only rank 0 marks."""
        marker = self._ranks[self._cards[0]]
        self._interrupt(HOLDING)
        self._saved_step = self._step
        marker.begin_pause()
        self._cluster.timeline.after(seconds, marker.end_pause)
        self._cluster.timeline.after(seconds, self.resume)

    def kill(self, node: Node | None = None) -> None:
        """The ranks on `node`, or all, die without a word. The others wait for them."""
        for card in [card for card in self._ranks if node in (None, card.node)]:
            del self._ranks[card]
            card.load = IDLE
        self.hang()

    def end(self, status: Status) -> None:
        for card, recorder in self._ranks.items():
            self._cluster.send(card.node, recorder.snapshot(status))
        self.kill()

    def _launch(self, rank: int, card: Card) -> None:
        neighbours = [other for other in self._cards if other.node is card.node]
        place = Place("none", rank, len(self._cards), neighbours.index(card), len(neighbours))
        device = Device(card.node.model.name, (card.uuid,))
        timeline = self._cluster.timeline
        recorder = self._ranks[card] = Recorder(
            self._options,
            Identity(self._name, place, card.node.name),
            lambda: device,
            timeline.clock,
        )

        def send() -> bool:
            if is_alive := self._ranks.get(card) is recorder:
                self._cluster.send(card.node, recorder.snapshot())
            return is_alive

        timeline.every(self._options.interval, send)

    def _interrupt(self, load: Load) -> None:
        self._interruptions += 1
        for card in self._ranks:
            card.load = load

    def _begin_step(self) -> None:
        seconds = self._recipe.step_seconds * self._cluster.noise.uniform(1 - _JITTER, 1 + _JITTER)
        if any(card.is_hot for card in self._cards):  # every rank waits for the slowest
            seconds /= HOT_CLOCK_RATIO
        began_after = self._interruptions
        self._cluster.timeline.after(seconds, lambda: self._end_step(began_after))

    def _end_step(self, began_after: int) -> None:
        if began_after != self._interruptions:
            return
        self._step += 1
        recipe = self._recipe
        for card, recorder in self._ranks.items():
            flops = recipe.mfu_ratio * card.node.model.peak_flops_per_second * recipe.step_seconds
            padding = (recipe.padding_tokens, flops * recipe.padding_tokens / recipe.tokens)
            recorder.report((self._step, recipe.tokens, flops, *padding, 0, 0))
        self._begin_step()
