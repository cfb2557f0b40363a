"""The service's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from patchloom.service.desk import Desk


class Metrics(Collector):
    def __init__(self, desk: Desk | None) -> None:
        self._desk, self.registry = desk, CollectorRegistry()
        self.requests = Counter("patchloom_requests", "Requests", ["route", "status"], registry=self.registry)
        self.seconds = Histogram("patchloom_request_seconds", "Time to answer", ["route"], registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        if (desk := self._desk) is None:
            return
        streams = desk.board.streams()
        yield GaugeMetricFamily("patchloom_streams", "Open streams", len(streams))
        yield GaugeMetricFamily("patchloom_waiting", "Requests that wait for their stream", desk.waiting)
        yield CounterMetricFamily("patchloom_batches", "Turns in which streams were answered", desk.batches)
        troubles = CounterMetricFamily("patchloom_troubles", "Problems in the input", labels=["kind"])
        for kind, count in desk.counts.items():
            troubles.add_metric([kind], count)
        yield troubles
        each = (
            (CounterMetricFamily, "rows", "Rows answered", lambda row: row["rows"]),
            (CounterMetricFamily, "alarms", "Alarms that began", lambda row: row["alarm_count"]),
            (GaugeMetricFamily, "alarm", "1 while it alarms", lambda row: row["state"] == "alarm"),
            (GaugeMetricFamily, "score", "The newest score or value", lambda row: (row["recent"] or [None])[-1]),
            (GaugeMetricFamily, "silent_seconds", "Time since its last rows came", lambda row: row["silent_for"]),
        )
        for family, name, meaning, read in each:
            metric = family(f"patchloom_stream_{name}", meaning, labels=["stream"])
            for row in streams:
                if (value := read(row)) is not None:
                    metric.add_metric([row["name"]], float(value))
            yield metric
