"""`leveret backup` makes a whole copy or none."""

import io
import stat
import tarfile

import pytest

from tests.cli.commands import LEVERET, failure, output, run, running, web_server
from tests.management.client import Api
from tests.support.running import KIB, MIB, Broker, Publisher, bodies_in, fill, padded

pytestmark = pytest.mark.leveret_only

JOURNAL_FILE = "journal/0000000000000000"


def test_a_copy_made_under_load_holds_all_that_was_confirmed(tmp_path):
    copy, backlog = tmp_path / "copy", [*padded(2000, 2 * KIB), b"large" * MIB]
    with Broker(tmp_path / "data", message_memory_bytes=MIB) as broker:
        fill(broker, "backlog", backlog)
        publisher = Publisher(broker)
        publisher.channel.queue_declare("busy", durable=True)
        publisher.send("busy", padded(1000, 500))
        publisher.wait_for_confirms()
        owed, sent = len(publisher.confirmed), 1000
        with running(*LEVERET, "backup", copy, "--data-dir", broker.data_dir) as backup:
            while backup.poll() is None and sent < 200_000:
                publisher.send("busy", padded(50, 500, first=sent))
                publisher.wait_for_confirms(unconfirmed_max=200)
                sent += 50
            assert (backup.stderr.read(), backup.wait()) == (b"", 0)
    assert {path.name for path in copy.iterdir()} == {
        "catalog.sqlite", "journal", "segments", "bodies", "audit", "streams", "indexes",
    }  # fmt: skip
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in [copy, *copy.rglob("*")])
    assert "is sound" in output(run(*LEVERET, "check", "--data-dir", copy))
    with Broker(copy) as restored:
        assert bodies_in(restored, "backlog") == backlog
        busy = bodies_in(restored, "busy")
        created = Api(restored.http_url).get("audit?action=queue.created")["items"]
    assert [entry["name"] for entry in created] == ["busy", "backlog"]
    assert len(busy) >= owed
    assert busy == padded(len(busy), 500)


def test_the_destination_must_be_new_or_empty(broker, tmp_path):
    words = [*LEVERET, "backup", tmp_path, "--url", broker.http_url]
    output(run(*words))
    assert failure(run(*words)) == f"{tmp_path} is not empty"


def archive(*names, kind=tarfile.REGTYPE):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "other"
            member.size = 2000 if member.isreg() and name != "complete" else 0
            tar.addfile(member, io.BytesIO(bytes(member.size)))
    return packed.getvalue()


BAD_ANSWERS = {
    "no end mark": (archive("catalog.sqlite", JOURNAL_FILE), "ended early"),
    "cut in a file": (archive("catalog.sqlite", "complete")[:1000], "ended early"),
    "foreign name": (archive("catalog.sqlite", "journal/../../x", "complete"), "unexpected"),
    "link": (archive("catalog.sqlite", "complete", kind=tarfile.SYMTYPE), "unexpected"),
}


@pytest.mark.parametrize(("answer", "problem"), BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_nothing_is_kept_of_a_bad_answer(tmp_path, answer, problem):
    with web_server(answer) as (url, _):
        assert problem in failure(run(*LEVERET, "backup", tmp_path / "copy", "--url", url))
    assert list(tmp_path.iterdir()) == []
