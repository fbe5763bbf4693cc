"""Checks passwords so that guessing is slow, and costs other clients nothing.

Slow hashes are verified off the loop, one at a time, with users and hosts taking turns. Once a
user's password has been verified, every later attempt, right or wrong, needs only a quick digest.
"""

from __future__ import annotations

import hashlib
import hmac
import os
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from leveret.broker.access.passwords import hash_password, is_slow, verify_password
from leveret.broker.access.users import GUEST, User
from leveret.broker.endpoint import Endpoint
from leveret.runtime.future import Future
from leveret.runtime.rate_limited_log import RateLimitedLog
from leveret.runtime.scheduler import Procedure

if TYPE_CHECKING:
    from leveret.broker.broker import Broker

REFUSAL_DELAY_MS = 500
_FAILURES_TOLERATED = 5
_FAILURES_KEPT_MS = 10_000
_SOURCES_KEPT = 4096
_NAME_LENGTH_MAX = 255
_WAIT_MS_MAX = 10_000  # By then the client's handshake has timed out.

_Source = tuple[str, str]  # A user's name, and the host that claims it.
LoginCallback = Callable[[User | None], None]


@dataclass(slots=True)
class InternalEndpoint(Endpoint):
    """Of a connection that the broker makes to itself, for a user whom it has checked already."""

    user: User | None = None


class Login:
    """Once `decided` is done, `user` is None if it was refused."""

    def __init__(self, name: str, password: bytes, endpoint: Endpoint, began_ms: int) -> None:
        self.name = name
        self.password = password
        self.endpoint = endpoint
        self.source: _Source = name, endpoint.peer_host
        self.started_ms = began_ms
        self.user: User | None = None
        self.decided = Future()
        self.abandoned = False  # Set when its client has gone.


class HashRequest:
    """Once `made` is done, `value` is the hash."""

    def __init__(self, algorithm: str, password: bytes) -> None:
        self.algorithm = algorithm
        self.password = password
        self.value = ""
        self.finished = Future()


class Logins:
    def __init__(self, broker: Broker, guest_loopback_only: bool) -> None:
        self._broker = broker
        self._scheduler = broker.scheduler
        self._guest_loopback_only = guest_loopback_only
        self._key = os.urandom(32)
        self._log = RateLimitedLog(broker.scheduler, "leveret.login")
        self._waiting: dict[_Source, deque[Login]] = {}  # In the order of their turns.
        self._failures: dict[_Source, tuple[int, int]] = {}  # How many in a row, and the last time.
        self._hash_requests: deque[HashRequest] = deque()
        self._hashing = Future(True)
        # Is given the logins of unknown users, and later calls its second argument with the user.
        self.external_backend: Callable[[Login, LoginCallback], None] | None = None
        self.outcomes: Counter[tuple[str, bool]] = Counter()  # By protocol, and whether accepted.

    @property
    def refused(self) -> int:
        return sum(count for (_, is_accepted), count in self.outcomes.items() if not is_accepted)

    def with_password(self, name: str, password: bytes, endpoint: Endpoint) -> Login:
        login = Login(name, password, endpoint, self._scheduler.now_ms)
        if isinstance(endpoint, InternalEndpoint):
            login.user = endpoint.user
            login.decided.resolve()
        elif self.external_backend is not None and name not in self._broker.users.by_name:
            self.external_backend(login, partial(self._on_backend_answer, login))
        elif not self._decide_quickly(login):
            self._waiting.setdefault(login.source, deque()).append(login)
            self._start_hashing()
        return login

    def with_certificate(self, endpoint: Endpoint) -> Login:
        login = Login(endpoint.certificate_name or "", b"", endpoint, self._scheduler.now_ms)
        protocols = self._broker.options.certificate_protocols
        if protocols is None or endpoint.protocol.partition(" ")[0].lower() in protocols:
            self._decide(login, self._broker.users.by_name.get(login.name), True)
        else:
            self._refuse(login, f"a certificate over {endpoint.protocol}, by tls_login_protocols,")
        return login

    def anonymous(self, password: bytes, endpoint: Endpoint) -> Login:
        """Log in a client that names no user as guest, unless `anonymous_login` is off."""
        if self._broker.options.anonymous_login:
            return self.with_password(GUEST, password or GUEST.encode(), endpoint)
        login = Login("", b"", endpoint, self._scheduler.now_ms)
        self._refuse(login, "a client that names no user")
        return login

    def request_hash(self, algorithm: str, password: bytes) -> HashRequest:
        wanted = HashRequest(algorithm, password)
        self._hash_requests.append(wanted)
        self._start_hashing()
        return wanted

    def cache_password(self, user: User, password: bytes) -> None:
        """This is the user's password."""
        user.password_digest = self._digest(password)

    def _digest(self, password: bytes) -> bytes:
        return hashlib.blake2s(password, key=self._key).digest()

    def _decide_quickly(self, login: Login) -> bool:
        user = self._broker.users.by_name.get(login.name)
        if user is None or not user.record.password_hash:
            is_right = False
        elif user.password_digest is not None:
            is_right = hmac.compare_digest(user.password_digest, self._digest(login.password))
        elif is_slow(user.record.hashing_algorithm):
            return False
        else:
            record = user.record
            is_right = verify_password(
                record.hashing_algorithm, record.password_hash, login.password
            )
        self._decide(login, user, is_right)
        return True

    def _on_backend_answer(self, login: Login, user: User | None) -> None:
        self._scheduler.read_clock()
        # Meanwhile the name may have been given to one of the broker's own users.
        self._decide(login, None if login.name in self._broker.users.by_name else user, True)

    def _decide(self, login: Login, user: User | None, is_right: bool) -> None:
        login.password = b""
        if user is None:
            # The name is left out: people type their password there by mistake.
            self._refuse(login, "an unknown user")
        elif not is_right:
            self._refuse(login, f"{user.name!r}, with a wrong password,")
        elif user.name == GUEST and self._guest_loopback_only and not login.endpoint.is_loopback:
            self._refuse(login, "'guest', who may connect from loopback only,")
        else:
            self.outcomes[login.endpoint.protocol, True] += 1
            login.user = user
            # Or a guesser would not need to wait for a refusal, only to miss the welcome.
            if self._recent_failures(login) < _FAILURES_TOLERATED:
                login.decided.resolve()
            else:
                self._answer_late(login)

    def _refuse(self, login: Login, who: str) -> None:
        self.outcomes[login.endpoint.protocol, False] += 1
        self._log.warning("Refused the login of %s from %s.", who, login.endpoint.peer())
        may_exist = self.external_backend is not None and len(login.name) <= _NAME_LENGTH_MAX
        if may_exist or login.name in self._broker.users.by_name:
            count = self._recent_failures(login) + 1
            self._failures.pop(login.source, None)
            self._failures[login.source] = count, self._scheduler.now_ms
            if len(self._failures) > _SOURCES_KEPT:
                del self._failures[next(iter(self._failures))]
        self._answer_late(login)

    def _recent_failures(self, login: Login) -> int:
        count, last_ms = self._failures.get(login.source, (0, 0))
        return count if self._scheduler.now_ms - last_ms < _FAILURES_KEPT_MS else 0

    def _answer_late(self, login: Login) -> None:
        # Counted from the start, so that the delay does not tell which users exist.
        remaining_ms = login.started_ms + REFUSAL_DELAY_MS - self._scheduler.now_ms
        self._scheduler.sleep(max(remaining_ms, 0)).then(login.decided.resolve)

    def _start_hashing(self) -> None:
        if self._hashing.done:
            self._hashing = self._scheduler.spawn(self._run_hash_jobs())

    def _run_hash_jobs(self) -> Procedure:
        while self._waiting or self._hash_requests:
            if self._hash_requests:
                yield from self._compute_hash(self._hash_requests.popleft())
            if self._waiting:
                yield from self._verify_next(next(iter(self._waiting)))

    def _compute_hash(self, wanted: HashRequest) -> Procedure:
        job = self._scheduler.offload(partial(hash_password, wanted.algorithm, wanted.password))
        yield job.finished
        if job.error is not None:
            raise job.error
        wanted.value, wanted.password = job.result, b""
        wanted.finished.resolve()

    def _verify_next(self, source: _Source) -> Procedure:
        name, logins = source[0], self._waiting.pop(source)
        login = logins.popleft()
        if logins:
            self._waiting[source] = logins
        if self._decide_quickly(login):
            return
        user = self._broker.users.by_name[name]
        if login.abandoned or self._scheduler.now_ms - login.started_ms > _WAIT_MS_MAX:
            self._refuse(login, f"{name!r}, who left or waited too long behind other attempts,")
            return
        record = user.record
        job = self._scheduler.offload(
            partial(verify_password, record.hashing_algorithm, record.password_hash, login.password)
        )
        yield job.finished
        if job.error is not None:
            raise job.error
        current = self._broker.users.by_name.get(name)
        is_right = (
            job.result and current is user and user.record.password_hash == record.password_hash
        )
        if is_right:
            self.cache_password(user, login.password)
        self._decide(login, current, is_right)
