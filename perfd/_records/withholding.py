"""Takes the evidence out of a record, for a reader who may not see it."""

from perfd._records import Json
from perfd.accounting._kinds import KINDS
from perfd.accounting._summary.evidence import CAUSE_KINDS


def without_evidence(record: Json, why: str) -> Json:
    """Return the record with no file name, function or exception in it, and with the reason."""
    summary = record["summary"]
    reason = {"evidence": f"The evidence is withheld: {why}."} if summary["evidence"] else {}
    findings = {key: _plain(summary[key]) for key in ("findings", "earlier_findings")}
    return record | {
        "summary": summary | findings | {"evidence": None, "absent": summary["absent"] | reason},
        "events": _plain(record["events"]),
    }


def _plain(entries: list[Json]) -> list[Json]:
    """Findings and events of two kinds quote the evidence in their messages."""

    def message(entry: Json) -> str:
        rank = "" if entry["rank"] is None else f": rank {entry['rank']}"
        return f"{KINDS[entry['kind']].title.capitalize()}{rank}."

    return [e | {"message": message(e)} if e["kind"] in CAUSE_KINDS else e for e in entries]
