"""Reading `/metrics` as Prometheus does."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    """Values by name, or by `name/value` where there is one label besides `model_name`."""
    found = {}
    for family in text_string_to_metric_families(text.decode()):
        for sample in family.samples:
            labels = [value for name, value in sample.labels.items() if name != "model_name"]
            key = "/".join([sample.name.removeprefix("lockstep:"), *labels])
            assert key not in found
            found[key] = sample.value
    return found
