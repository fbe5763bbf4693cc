"""Arguments, headers and publishes that the tests of queue features share."""

import time

from tests.support.messaging import publish

GROUPS = {"x-message-groups": True}
UNIQUE = {"x-message-deduplication": True}


def now_ms():
    return time.time() * 1000


def after(wait_ms):
    return {"x-deliver-after": wait_ms}


def keyed(key):
    return {"x-deduplication-header": key}


def publish_in_groups(channel, queue, *bodies, headers=None, **properties):
    """Publish the bodies, each in the group that its first character names."""
    for body in bodies:
        group = {"x-group-id": body[:1].decode()}
        publish(channel, queue, body, headers=group | (headers or {}), **properties)


def bodies_of(messages):
    return [message.body for message in messages]
