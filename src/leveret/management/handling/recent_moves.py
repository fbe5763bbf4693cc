"""Remembers recent moves by their id, so that a retried request does not move messages twice."""

from msgspec import UNSET, Struct, UnsetType

from leveret.broker.inspection.move import Move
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
    # These are set only for a move with an id.
    problem_code: str | UnsetType = UNSET
    blocked: list[str] | UnsetType = UNSET
    done: bool | UnsetType = UNSET


def progress_of(move: Move | MoveResult) -> MoveResult:
    if isinstance(move, MoveResult):
        return move
    problem = move.problem
    texts = ("", "") if problem is None else (problem.detail, problem.cause or "refused")
    return MoveResult(move.moved, move.skipped, *texts, list(move.blocked), move.done.done)


class RecentMoves(dict[Key, Move | MoveResult]):
    """The latest moves that have an id. Of a finished one, only the result is kept."""

    def remember(self, key: Key, move: Move) -> None:
        def keep_only_result() -> None:
            if key in self:
                self[key] = progress_of(move)

        if len(self) >= _KEPT_MAX:
            del self[next(iter(self))]
        self[key] = move
        move.done.then(keep_only_result)
