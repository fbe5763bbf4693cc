"""Downloading a backup, and starting a broker from it."""

import io
import tarfile
from contextlib import closing

from tests.management.client import Api, basic
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until


def test_a_backup_is_a_data_directory(api, vhost, tmp_path):
    api.put(f"queues/{vhost}/q", durable=True)
    bodies = ["small", "large" * 300_000]
    for body in bodies:
        api.publish(vhost, "q", body, delivery_mode=2)
    with tarfile.open(fileobj=io.BytesIO(api.send("GET", "backup").body)) as archive:
        names = archive.getnames()
        for folder in ("journal", "segments", "bodies"):
            (tmp_path / "copy" / folder).mkdir(parents=True)
        for name in names[:-1]:
            (tmp_path / "copy" / name).write_bytes(archive.extractfile(name).read())
    assert (names[0], names[-1]) == ("catalog.sqlite", "complete")
    with BrokerProcess(tmp_path / "copy") as copy:
        assert [message["payload"] for message in Api(copy.http_url).take(vhost, "q")] == bodies


def test_an_abandoned_backup_lets_go_of_its_files(api, managed, vhost, open_channel):
    channel = open_channel()
    channel.queue_declare("q")
    channel.basic_publish("", "q", bytes(20 << 20))
    with closing(api.connect()) as connection:
        connection.request("GET", "/api/backup", None, {"Authorization": basic("guest", "guest")})
        with connection.getresponse():
            channel.queue_purge("q")
    wait_until(lambda: not list((managed.data_dir / "bodies").iterdir()))
