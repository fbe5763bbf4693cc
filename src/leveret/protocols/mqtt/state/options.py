"""The plugin's settings that change how a connection is served."""

from dataclasses import dataclass

from leveret.broker.endpoint import CertificateField


@dataclass(frozen=True)
class MqttOptions:
    """What is asked of a client's id, and what is done with its messages."""

    client_id_field: CertificateField | None = None  # The id must equal this, if it is present.
    client_id_header: bool = False
    disconnect_on_unauthorized: bool = True
    replicate_sessions: bool = True
