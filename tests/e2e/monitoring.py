"""Reads /metrics as Prometheus's own client does, and makes up a Jetson's sensors."""

from prometheus_client.parser import text_string_to_metric_families


class Metrics:
    """`Metrics(server)("coppice_pool_pages", state="free")` sums the samples with those labels."""

    def __init__(self, server):
        response = server.get("/metrics")
        assert response.status == 200
        assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        self.families = list(text_string_to_metric_families(response.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def matching(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def __contains__(self, name):
        return bool(self.matching(name))

    def __call__(self, name, **labels):
        samples = self.matching(name, **labels)
        assert samples, f"there is no {name} with {labels}"
        return sum(sample.value for sample in samples)


def write_thor_sensor(folder, watts):
    """For --power-sensors. The reading is replaced at once, as a kernel's would be."""
    chip = folder / "hwmon5"
    chip.mkdir(parents=True, exist_ok=True)
    for name, text in {"name": "ina238", "label": "VIN", "power1_input": int(watts * 1e6)}.items():
        (chip / "new").write_text(f"{text}\n")
        (chip / "new").replace(chip / name)
    return folder
