"""Remembers recent moves by their id, so that a retried request does not move messages twice."""

from msgspec import UNSET, Struct, UnsetType

from leveret.broker.inspection.transfer import Transfer
from leveret.management.json_codec import schema_name

_KEPT_MAX = 1000

Key = tuple[str, str, str, str]  # The user, the virtual host, the queue and the id.


@schema_name("Moved")
class MoveResult(Struct):
    """The result of a move.

    `problem` says why some messages did not move. `blocked` are the targets that were full or down.
    """

    moved: int
    skipped: int
    problem: str
    copied: int | UnsetType = UNSET  # For a copy, the same as `moved`.
    # These are set only for a move with an id.
    problem_code: str | UnsetType = UNSET
    blocked: list[str] | UnsetType = UNSET
    done: bool | UnsetType = UNSET


def progress_of(move: Transfer | MoveResult) -> MoveResult:
    if isinstance(move, MoveResult):
        return move
    problem, copied = move.problem, move.moved if move.keeps_originals() else UNSET
    text, code = ("", "") if problem is None else (problem.detail, problem.cause or "refused")
    return MoveResult(
        move.moved, move.skipped, text, copied, code, list(move.blocked), move.done.done
    )


class RecentMoves(dict[Key, Transfer | MoveResult]):
    """The latest moves that have an id. Of a finished one, only the result is kept."""

    def remember(self, key: Key, move: Transfer) -> None:
        def keep_only_result() -> None:
            if key in self:
                self[key] = progress_of(move)

        if len(self) >= _KEPT_MAX:
            del self[next(iter(self))]
        self[key] = move
        move.done.then(keep_only_result)
