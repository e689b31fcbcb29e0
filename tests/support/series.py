from prometheus_client.parser import text_string_to_metric_families


class Series:
    """A parsed scrape. Names are given without the leading `perfd_`."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def find(self, name, /, **labels):
        return [
            sample
            for sample in self.samples
            if sample.name == f"perfd_{name}" and labels.items() <= sample.labels.items()
        ]

    def __call__(self, name, /, **labels):
        """The value of the one matching series, or None if there is none."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def names(self, prefix, **labels):
        return {
            sample.name.removeprefix("perfd_")
            for sample in self.samples
            if sample.name.startswith(f"perfd_{prefix}") and labels.items() <= sample.labels.items()
        }

    def state(self, **labels):
        states = [s.labels["state"] for s in self.find("run_state", **labels) if s.value]
        assert len(states) <= 1, states
        return states[0] if states else None

    def findings(self, **labels):
        return {sample.labels["kind"] for sample in self.find("run_finding", **labels)}
