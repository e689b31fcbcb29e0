"""Takes a posted snapshot or ending into the ledger, and makes its reply."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

from perfd._compat import forward
from perfd._evidence import EvidenceRequest, Failure
from perfd.accounting import InvalidSnapshotError, Ledger, LimitError
from perfd.accounting._state.process import DevicePeakLike, Link
from perfd.accounting._summary.evidence import without_evidence
from perfd.accounting.views import RunView
from perfd.devices.poller import Poller
from perfd.devices.rating import PeakResolver
from perfd.protocol import Snapshot
from perfd.server import access
from perfd.server._recorder import Recorder
from perfd.server._refresher import Refresher
from perfd.server._scheduler import CooperativeScheduler
from perfd.server.intake import RequestError, check_type, parse_ending, parse_snapshot
from perfd.server.replies import Asked, Ended, Problem, Receipt, as_json
from perfd.server.settings import Settings

SNAPSHOT_RESULTS = ("accepted", "stale", "invalid", "denied", "refused")

Peer = tuple[str, int] | None
Headers = Mapping[bytes, bytes]  # by their names in lower case
Result = Literal["accepted", "stale"]

_RESULT_BY_STATUS = {401: "denied", 403: "denied", 429: "refused"}  # any other is "invalid"


class Receiver:
    """Handles the routes that write, and counts the results of snapshots."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        resolver: PeakResolver,
        poller: Poller,
        clock: Callable[[], float],
        scheduler: CooperativeScheduler,
        refusals: Counter[str],
        recorder: Recorder | None = None,
    ) -> None:
        self.results = dict.fromkeys(SNAPSHOT_RESULTS, 0)
        self._settings = settings
        self._ledger = ledger
        self._resolver = resolver
        self._poller = poller
        self._clock = clock
        self._refresher = Refresher(ledger, scheduler, clock)
        self._refusals = refusals
        self._recorder = recorder
        self._evidence_rule = access.EvidenceRule(settings)
        # The replies that were made from one view, by what else they depend on.
        self._receipts: tuple[RunView | None, dict[object, bytes]] = (None, {})

    def refusal(self, peer: Peer, headers: Headers) -> access.Refusal | None:
        """Return the reason why this sender may not write, if there is one."""
        token, origin = headers.get(b"authorization", b""), headers.get(b"origin")
        address = peer[0] if peer else "0.0.0.0"
        return access.refusal(
            self._settings, address, token.decode("latin-1"), is_a_page=origin is not None
        )

    def evidence_refusal(self, peer: Peer, headers: Headers, own: Peer) -> access.Refusal | None:
        """Return the reason why this reader may not see evidence, if there is one."""
        host = headers.get(b"host", b"").decode("latin-1")
        return self._evidence_rule.refusal(self.refusal(peer, headers), host, own[0] if own else "")

    async def handle(
        self, peer: Peer, headers: Headers, body: bytes, link: Link | None = None, own: Peer = None
    ) -> tuple[int, bytes]:
        """Take one request, and return the reply's status and JSON."""
        try:
            snapshot, result = self._ingest(peer, headers, body)
        except RequestError as error:
            return error.status, self._refuse_snapshot(error)
        if link and result == "accepted" and (process := self._ledger.process(snapshot.client_id)):
            process.watch(link)
        if self._recorder and result == "accepted":
            self._recorder.after(snapshot)
        await self._refresher.after(snapshot)
        view = self._ledger.latest(snapshot.run).view
        has_evidence = view is not None and (view.evidence or view.stall or view.findings)
        refused = self.evidence_refusal(peer, headers, own) if has_evidence else None
        request = self._ledger.ask(snapshot.client_id, self._clock())
        return 200, self._receipt(view, result, request, refused)

    def handle_stacks(
        self, peer: Peer, headers: Headers, own: Peer, run: str | None
    ) -> tuple[int, bytes]:
        """Take a request for stacks, and return the reply's status and JSON."""
        if refused := self.evidence_refusal(peer, headers, own):
            return refused.status, as_json(Problem(detail=f"no evidence: {refused.detail}"))
        if not self._settings.evidence:
            return 403, as_json(Problem(detail="this daemon has PERFD_EVIDENCE=0"))
        return 200, as_json(Asked(runs=self._ledger.request_stacks(run, self._clock())))

    def handle_ending(self, peer: Peer, headers: Headers, body: bytes) -> tuple[int, bytes]:
        """Take the end of a command, and return the reply's status and JSON."""
        try:
            self._check(peer, headers)
            ending = parse_ending(body)
        except RequestError as error:
            return error.status, self._problem(error)
        names = self._ledger.end(ending, self._clock())
        if self._recorder:
            for name in names:
                self._recorder.look_soon(name)
        return 200, as_json(Ended(runs=names))

    def _check(self, peer: Peer, headers: Headers) -> None:
        if refused := self.refusal(peer, headers):
            raise RequestError(refused.status, refused.detail)
        check_type(headers.get(b"content-type", b""))

    def _ingest(self, peer: Peer, headers: Headers, body: bytes) -> tuple[Snapshot, Result]:
        self._check(peer, headers)
        snapshot, now = parse_snapshot(body), self._clock()
        if not self._settings.evidence:
            failure = snapshot.failure and Failure(from_a_peer=snapshot.failure.from_a_peer)
            snapshot = replace(snapshot, gives_stacks=False, stacks=None, failure=failure)
        try:
            result = self._ledger.ingest(snapshot, self._device_peak(snapshot, now), now)
        except InvalidSnapshotError as error:
            raise RequestError(422, str(error), field=error.field) from None
        except LimitError as error:
            raise RequestError(429, str(error), limit=error.limit) from None
        self.results[result] += 1
        return snapshot, result

    def _device_peak(self, snapshot: Snapshot, now: float) -> DevicePeakLike:
        earlier = self._ledger.process(snapshot.client_id)
        if (
            earlier is not None
            and not earlier.device_peak.gpu_indices
            and self._resolver.is_elsewhere_and_alike(earlier.snapshot, snapshot)
        ):
            return earlier.device_peak
        return self._resolver.resolve(snapshot, self._poller.inventory, now)

    def _receipt(
        self,
        view: RunView | None,
        result: Result,
        request: EvidenceRequest | None,
        refused: access.Refusal | None,
    ) -> bytes:
        """Encode the run's latest figures. The ranks share these bytes until the next refresh."""
        if view is not self._receipts[0]:
            self._receipts = (view, {})
        encoded, key = self._receipts[1], (result, request, refused)
        if key not in encoded:
            receipt = Receipt(
                result=result,
                figures=without_evidence(view, refused.detail) if view and refused else view,
                stall_after_seconds=self._settings.stall_after,
                start_limit_seconds=self._settings.start_limit,
                pause_limit_seconds=self._settings.pause_limit,
                evidence_request=request,
            )
            encoded[key] = as_json(receipt)
        return encoded[key]

    def _refuse_snapshot(self, error: RequestError) -> bytes:
        self.results[_RESULT_BY_STATUS.get(error.status, "invalid")] += 1
        return self._problem(error)

    def _problem(self, error: RequestError) -> bytes:
        if error.limit is not None:
            self._refusals[error.limit] += 1
        return as_json(Problem(detail=str(error), field=error.field, limit=error.limit))


forward(__name__)
