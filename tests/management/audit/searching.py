"""Reads the audit log as a client would."""

from urllib.parse import urlencode

from tests.support.waiting import wait_until


def entries(api, **filters):
    return api.get(f"audit?{urlencode({'limit': 1000} | filters)}")["items"]


def actions(api, **filters):
    """The actions that match, the oldest first."""
    return [entry["action"] for entry in reversed(entries(api, **filters))]


def only(api, **filters):
    """Waits for an entry that matches, which must be the only one."""
    wait_until(lambda: entries(api, **filters))
    (entry,) = entries(api, **filters)
    return entry


def counts(entry):
    kinds = "ready", "unacknowledged", "delayed"
    return entry["messages"], *[entry["details"].get(f"messages_{kind}") for kind in kinds]
