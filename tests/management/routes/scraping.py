"""Reading metrics as Prometheus does."""

from prometheus_client.parser import text_string_to_metric_families


def scrape(api, path="/metrics"):
    families = list(text_string_to_metric_families(api.send("GET", path).body.decode()))
    assert len({family.name for family in families}) == len(families)
    return {
        (sample.name, sample.labels.get("queue")): sample.value
        for family in families
        for sample in family.samples
    }
