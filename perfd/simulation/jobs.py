"""An invented training job, whose ranks each report to a real recorder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from perfd.client._environment.device import Device
from perfd.client._environment.identity import Identity
from perfd.client._environment.launchers import RankInfo
from perfd.client._options import Options
from perfd.client._recording.checkpoint import SavedState
from perfd.client._recording.recorder import Recorder
from perfd.protocol import Ending, Parallelism, Status
from perfd.simulation._steps import play_step
from perfd.simulation.cluster import Cluster
from perfd.simulation.hardware import HOLDING, IDLE, WAITING, Card, Load, Node

_STARTUP_SECONDS = 5.0
_JITTER = _REST = 0.01  # of the step time
_RESIDENT_BYTES = 6 * 2**30
_ITEMS_PER_SECOND = (400, 20)  # of tokenizing, at its start and at its end


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What each rank does in a step while all is well."""

    mfu_ratio: float
    step_seconds: float
    tokens: int
    team: str = "research"
    padding_tokens: int = 0
    recompute_ratio: float = 0.0  # of the model's FLOPs
    utilization_ratio: float = 0.98
    # Shares of the step:
    compute_ratio: float = 0.28  # the forward pass. The backward pass takes twice as long
    optimizer_ratio: float = 0.05
    generation_ratio: float = 0.0
    gc_ratio_by_rank: Mapping[int, float] = field(default_factory=dict)
    data_ratio: float = 0.01
    data_ratio_by_rank: Mapping[int, float] = field(default_factory=dict)
    work_by_rank: Sequence[float] = ()  # where it is uneven; their mean is 1
    pipeline: Parallelism | None = None  # neighbouring ranks are in one stage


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
            options or Options(),
            interval=cluster.interval_seconds,
            simulated=True,
            tag=self._name,
            labels={
                "team": f"simulated-{recipe.team}",
                "user": "simulated-bot",
            },
        )
        self._ranks: dict[Card, Recorder] = {}
        self._step = self._saved_step = 0
        self._states: dict[Card, SavedState] = {}
        self._leaked_bytes = 0.0
        self._interruptions = 0  # each cancels the step that is under way

    def start(self, tokenizing_seconds: float = 0) -> None:
        """Launch new processes, which go on from the latest save."""
        self._step = self._saved_step
        for rank, card in enumerate(self._cards):
            self._launch(rank, card)
        self._interrupt(HOLDING)
        if tokenizing_seconds:
            self._tokenize(tokenizing_seconds)
        self._cluster.timeline.after(tokenizing_seconds + _STARTUP_SECONDS, self.resume)

    def hang(self, culprit: int, seconds: float) -> None:
        """One rank stops just short of the end of a step, and its peers wait for it."""
        self._step += 1
        self._report([rank for rank in range(len(self._cards)) if rank != culprit])
        self._interrupt(WAITING)
        self._cluster.timeline.after(seconds, partial(self._report, [culprit]))
        self._cluster.timeline.after(seconds, self.resume)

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
        self._states = {card: rank.save(rank.identity) for card, rank in self._ranks.items()}
        marker.begin_pause("checkpoint")
        self._cluster.timeline.after(seconds, partial(marker.end_pause, "checkpoint"))
        self._cluster.timeline.after(seconds, self.resume)

    def kill(self, node: Node | None = None) -> None:
        """The ranks on `node`, or all, die without a word. The others wait for them."""
        for card in [card for card in self._ranks if node in (None, card.node)]:
            del self._ranks[card]
            card.load = IDLE
        self._interrupt(WAITING)

    def end(self, status: Status) -> None:
        for card, recorder in self._ranks.items():
            self._cluster.send(card.node, recorder.snapshot(status))
        self.kill()

    def cancel(self) -> None:
        """SIGTERM kills every rank, and the `perfd run` on each node says so."""
        self.kill()
        ending = Ending(tag=self._options.tag, exit_code=143, seconds_since_cancel=0)
        for node in dict.fromkeys(card.node for card in self._cards):
            self._cluster.send(node, ending)

    def _launch(self, rank: int, card: Card) -> None:
        neighbours = [other for other in self._cards if other.node is card.node]
        rank_info = RankInfo(
            "none", rank, len(self._cards), neighbours.index(card), len(neighbours)
        )
        device = Device(card.node.model.name, (card.uuid,))
        timeline = self._cluster.timeline
        recorder = self._ranks[card] = Recorder(
            self._options,
            Identity(self._name, rank_info, card.node.name),
            lambda: device,
            timeline.clock,
            unix_clock=timeline.clock,
            resident_bytes=lambda: _RESIDENT_BYTES + (0 if rank else self._leaked_bytes),
            allocator_bytes=lambda _: card.allocator_bytes(),
        )
        if pipeline := self._recipe.pipeline:
            stage = rank * pipeline.pipeline // len(self._cards)
            recorder.parallelism = replace(pipeline, stage=stage)
        if card in self._states:
            recorder.load(self._states[card])

        def send() -> bool:
            if is_alive := self._ranks.get(card) is recorder:
                self._cluster.send(card.node, recorder.snapshot())
            return is_alive

        timeline.every(self._options.interval, send)

    def _tokenize(self, seconds: float) -> None:
        """On rank 0, ever more slowly, while its memory grows."""
        first, last = _ITEMS_PER_SECOND
        rates = [first * (last / first) ** (n / seconds) for n in range(round(seconds))]
        recorder = self._ranks[self._cards[0]]

        def tell(second: int) -> None:
            self._leaked_bytes = 2**26 * second
            recorder.progress("tokenize", round(sum(rates[:second])), round(sum(rates)))

        for second in range(len(rates) + 1):
            self._cluster.timeline.after(second, partial(tell, second))

    def _interrupt(self, load: Load) -> None:
        self._interruptions += 1
        for card in self._ranks:
            card.load = load

    def _work(self, rank: int) -> float:
        return self._recipe.work_by_rank[rank] if self._recipe.work_by_rank else 1

    def _begin_step(self) -> None:
        recipe, after = self._recipe, self._cluster.timeline.after
        seconds = recipe.step_seconds * self._cluster.noise.uniform(1 - _JITTER, 1 + _JITTER)
        slowest = min(card.clock_ratio for card in self._cards)  # every rank waits for it
        for rank, card in enumerate(self._cards):
            phases = ((name, seconds * share) for name, share in self._phases(rank, 1 / slowest))
            play_step(self._cluster.timeline, self._ranks[card], phases)
        extra = recipe.recompute_ratio + recipe.padding_tokens / recipe.tokens
        hfu = recipe.mfu_ratio * (1 + extra) * slowest
        for card in self._cards:
            card.load = card.load._replace(tensor=min(hfu / card.clock_ratio, 1))
        after(seconds / slowest, partial(self._end_step, self._interruptions))

    def _phases(self, rank: int, length: float) -> list[tuple[str, float]]:
        """Return a rank's phases in a step of this length, all in units of the usual step."""
        recipe, clock = self._recipe, self._cards[rank].clock_ratio
        forward = recipe.compute_ratio * self._work(rank) / clock
        own = {
            "data": recipe.data_ratio_by_rank.get(rank, recipe.data_ratio),
            "generation": recipe.generation_ratio / clock,
            "gc": recipe.gc_ratio_by_rank.get(rank, 0),
            "forward": forward,
            "backward": 2 * forward,
        }
        waited = length - sum(own.values()) - recipe.optimizer_ratio - _REST
        wait = "communication" if len(self._cards) > 1 else "rest"
        wait = "bubble" if recipe.pipeline else wait
        return [*own.items(), (wait, waited), ("optimizer", recipe.optimizer_ratio)]

    def _end_step(self, began_after: int) -> None:
        if began_after == self._interruptions:
            self._step += 1
            self._report(range(len(self._cards)))
            self._begin_step()

    def _report(self, ranks: Sequence[int]) -> None:
        recipe = self._recipe
        for rank in ranks:
            card, work = self._cards[rank], self._work(rank)
            peak = card.node.model.peak_flops_per_second
            flops = recipe.mfu_ratio * peak * recipe.step_seconds * work
            padding = (recipe.padding_tokens * work, flops * recipe.padding_tokens / recipe.tokens)
            counts = (recipe.tokens * work, flops, *padding, flops * recipe.recompute_ratio, 0)
            self._ranks[card].report((self._step, *counts))
