"""The stream protocol's response codes, and the code for each of the broker's refusals."""

from enum import IntEnum

from leveret.broker.context import BrokerContext
from leveret.broker.errors import RefusalError, ReplyCode


class Code(IntEnum):
    """A response code. Close and MetadataUpdate carry one too."""

    OK = 1
    STREAM_DOES_NOT_EXIST = 2
    SUBSCRIPTION_ID_ALREADY_EXISTS = 3
    SUBSCRIPTION_ID_DOES_NOT_EXIST = 4
    STREAM_ALREADY_EXISTS = 5
    STREAM_NOT_AVAILABLE = 6
    SASL_MECHANISM_NOT_SUPPORTED = 7
    AUTHENTICATION_FAILURE = 8
    SASL_ERROR = 9
    SASL_CHALLENGE = 10
    SASL_AUTHENTICATION_FAILURE_LOOPBACK = 11
    VIRTUAL_HOST_ACCESS_FAILURE = 12
    UNKNOWN_FRAME = 13
    FRAME_TOO_LARGE = 14
    INTERNAL_ERROR = 15
    ACCESS_REFUSED = 16
    PRECONDITION_FAILED = 17
    PUBLISHER_DOES_NOT_EXIST = 18
    NO_OFFSET = 19
    SASL_CANNOT_CHANGE_MECHANISM = 20
    SASL_CANNOT_CHANGE_USERNAME = 21


_CODES = {
    ReplyCode.CONNECTION_FORCED: Code.STREAM_NOT_AVAILABLE,
    ReplyCode.ACCESS_REFUSED: Code.ACCESS_REFUSED,
    ReplyCode.NOT_FOUND: Code.STREAM_NOT_AVAILABLE,  # A name that is unknown gives a StreamError.
    ReplyCode.RESOURCE_ERROR: Code.STREAM_NOT_AVAILABLE,
    ReplyCode.INTERNAL_ERROR: Code.INTERNAL_ERROR,
}


class StreamError(RefusalError):
    """A refusal that has a code of its own in the stream protocol."""

    def __init__(self, response_code: Code, detail: str) -> None:
        super().__init__(ReplyCode.PRECONDITION_FAILED, detail)
        self.args = (f"{response_code.name} - {detail}",)
        self.response_code = response_code


class FrameError(StreamError):
    """A frame cannot be understood, so the connection must close."""

    def __init__(self, detail: str, response_code: Code = Code.UNKNOWN_FRAME) -> None:
        super().__init__(response_code, detail)


def count_error(context: BrokerContext, code: Code) -> None:
    context.protocol_counts["stream"].count_error(code.name)


def code_of(refusal: Exception) -> Code:
    if isinstance(refusal, StreamError):
        return refusal.response_code
    if isinstance(refusal, RefusalError):
        return _CODES.get(refusal.code, Code.PRECONDITION_FAILED)
    return Code.STREAM_NOT_AVAILABLE
