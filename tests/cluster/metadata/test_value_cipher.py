"""Encrypting one stored value, and a plain write that arrives after encryption has begun."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.cluster.metadata.encryption import ValueCipher, is_encrypted, writers_revision
from leveret.cluster.metadata.operations import Put
from tests.cluster.in_process import on_loop, until
from tests.cluster.membership.plain_keys import kept_keys

pytestmark = pytest.mark.leveret_only

CIPHER = ValueCipher(bytes(32))


@given(st.text(), st.binary(), st.integers(0, 2**63 - 1), st.data())
def test_a_value_decrypts_only_unaltered_and_under_its_key_and_secret(key, plain, revision, data):
    value = CIPHER.encrypt(key, plain, revision)
    assert (CIPHER.decrypt(key, value), writers_revision(value)) == (plain, revision)
    assert is_encrypted(value)
    at = data.draw(st.integers(0, len(value) - 1))
    altered = value[:at] + bytes([value[at] ^ data.draw(st.integers(1, 255))]) + value[at + 1 :]
    assert [CIPHER.decrypt(key, bad) for bad in (altered, value[:at], plain)] == [None] * 3
    assert CIPHER.decrypt(key + "x", value) is None
    assert ValueCipher(bytes(31) + b"\1").decrypt(key, value) is None


@on_loop
async def test_a_read_gives_a_rejected_value_its_revision_and_the_last_good_value(parts):
    (a,) = await parts.linked(parts.member("a"))
    await a.wait_applied((await a.metadata.txn([], [Put("user/ann", b"good")])).revision)
    await a._tasks.cancel()  # So that it does not repair the values.
    forged = await parts.client().txn([], [Put("user/ann", b"bad"), Put("user/eve", b"bad")])
    ann, eve = (await a.metadata.get("user/ann", "user/eve")).entries
    assert (ann.value, ann.mod_revision, eve) == (b"good", forged.revision, None)
    _, loaded = await a.metadata.load()
    assert (loaded["user/ann"], loaded.get("user/eve")) == (ann, None)


@on_loop
async def test_a_plain_write_that_is_delayed_past_the_upgrade_fails(parts):
    keys = kept_keys()
    await parts.client().txn([], [Put(key, keys[key]) for key in ("cluster", "secret")])
    late = parts.member("b")
    await late.open(2)
    await late._tasks.cancel()  # Its mirror stops here.
    (a,) = await parts.linked(parts.member("a"))
    await until(lambda: a.metadata.protection.is_required)
    assert not (await late.metadata.txn([], [Put("user/late", b"plain")])).succeeded
