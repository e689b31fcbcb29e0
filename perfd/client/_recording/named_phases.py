"""Begins and ends the phases that the user names with `phase()`."""

from collections.abc import Callable

from perfd.client._log import WarnOnce
from perfd.client._options import clean_text
from perfd.client._recording.open_blocks import BlockHandle
from perfd.client._recording.phase_clock import PhaseClock
from perfd.protocol import MAX_NAMED_PHASES, MAX_PHASE_NAME, OTHER_CAUSES, PHASES


class NamedPhases:
    """Checks the names, and keeps their number bounded: each name is a label in Prometheus."""

    def __init__(self, clock: PhaseClock, log: WarnOnce) -> None:
        self._clock, self._log = clock, log
        self._names: dict[str, str] = {name: name for name in PHASES if name != "rest"}
        self._room = MAX_NAMED_PHASES

    def begin(self, name: object) -> Callable[[], None]:
        """Begin a phase, and return the function that ends it."""
        clock = self._clock

        def end() -> None:
            try:
                if phase is not None:
                    clock.leave(phase)
            except BaseException:
                handle.was_interrupted = True
                raise

        handle, known = BlockHandle(end), self._accept(name)
        try:
            phase = clock.enter(known, handle) if known else None
        except BaseException:
            handle.was_interrupted = True
            raise
        return end

    def _accept(self, name: object) -> str | None:
        if isinstance(name, str) and name in self._names:
            return self._names[name]
        text = clean_text(name.strip()) if isinstance(name, str) else ""
        if not 0 < len(text) <= MAX_PHASE_NAME:
            problem = f"its name must be a string of 1 to {MAX_PHASE_NAME} characters"
        elif text in (*OTHER_CAUSES, "rest"):
            problem = f"perfd uses the name {text!r} itself"
        elif text in self._names:
            return text
        elif self._room:
            self._room -= 1
            return self._names.setdefault(text, text)
        else:
            problem = (
                f"a run may have at most {MAX_NAMED_PHASES} phase names, and {text!r} would be one "
                "too many"
            )
        self._log.bad_input("phase", f"a phase() is not timed: {problem}")
        return None
