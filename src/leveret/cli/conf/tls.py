"""Translates the keys for the server's certificate and for those of clients."""

from leveret.cli.conf.draft import Draft
from leveret.cli.conf.listeners import TLS_PORTS
from leveret.cli.conf.reader import RabbitConf
from leveret.cli.conf.values import boolean, one_of, unquoted, whole_number
from leveret.cli.errors import CommandError

_VERIFY = one_of("verify_peer", "verify_none")


def translate_tls(draft: Draft) -> None:
    conf = draft.conf
    if not draft.has(*TLS_PORTS):
        for pattern in ("ssl_*", "management.ssl.*"):
            draft.leave_out(pattern, "no TLS listener uses it")
        return
    _translate_server_certificate(draft)
    if key := conf.first("trust_store.*"):
        raise conf.refusal(key, "Leveret has no trust store, so others' certificates would pass")
    if conf.take("ssl_options.verify", _VERIFY) == "verify_peer":
        _translate_client_certificates(draft)
        _translate_certificate_logins(draft)
        _translate_client_ids(draft)
    _require_same_client_checks(draft)


def _translate_server_certificate(draft: Draft) -> None:
    conf = draft.conf
    key = conf.first(
        "ssl_options.certfile",
        "management.ssl.certfile",
        "management.listener.ssl_opts.certfile",
        "web_*.ssl.certfile",
    )
    if not key:
        raise CommandError("a TLS listener needs ssl_options.certfile, which is missing")
    draft.set("tls_certificate", conf.take(key, unquoted), key)
    key = key.removesuffix("certfile") + "keyfile"
    draft.set("tls_key", conf.take(key, unquoted), key)
    for key, name in (("certfile", "tls_certificate"), ("keyfile", "tls_key")):
        for other in conf.matching(f"*.ssl.{key}"):
            if conf.peek(other, unquoted) == draft.settings.get(name):
                conf.used.add(other)
    if not draft.has("amqps_port", "https_port"):
        draft.notes.append("tls_certificate opens amqps_port and https_port too.")


def _translate_client_certificates(draft: Draft) -> None:
    conf, key = draft.conf, "ssl_options.cacertfile"
    if key not in conf.entries:
        raise CommandError(f"ssl_options.verify = verify_peer needs {key}, which is missing")
    draft.set("tls_client_ca", conf.take(key, unquoted), key)
    if conf.take("ssl_options.fail_if_no_peer_cert", boolean):
        draft.settings["tls_client_certificate"] = "required"
    _require_plain_verification(conf, "ssl_options")


def _require_plain_verification(conf: RabbitConf, prefix: str) -> None:
    if conf.take(key := f"{prefix}.crl_check", unquoted) not in (None, "false"):
        raise conf.refusal(key, "Leveret reads no revocation list, so revoked ones would pass")
    if key := conf.first(f"{prefix}.depth"):
        raise conf.refusal(key, "Leveret takes a client's chain of any length")


def _translate_certificate_logins(draft: Draft) -> None:
    """Let a certificate log in only in the protocols where RabbitMQ has that turned on."""
    conf = draft.conf
    mechanisms = conf.matching("auth_mechanisms.*")
    external = [key for key in mechanisms if conf.peek(key, unquoted) == "EXTERNAL"]
    conf.used.update(external)
    protocols = ["amqp"] if external else []
    protocols += [
        name for name in ("mqtt", "stomp") if conf.take(f"{name}.ssl_cert_login", boolean)
    ]
    if draft.has("streams_port") and (conf.take("stream.ssl_cert_login", boolean) or external):
        protocols.append("stream")
    if conf.peek("ssl_cert_login_san_type", unquoted) == "other_name":
        draft.leave_out("ssl_cert_login_*", "an other_name cannot log in, so no certificate will")
        protocols = []
    else:
        for suffix in ("from", "san_type"):
            key = f"ssl_cert_login_{suffix}"
            draft.set(f"tls_login_{suffix}", conf.take(key, unquoted), key)
        key = "ssl_cert_login_san_index"
        draft.set("tls_login_san_index", conf.take(key, whole_number), key)
    draft.settings["tls_login_protocols"] = protocols or ["none"]


def _translate_client_ids(draft: Draft) -> None:
    """Tie the id of an MQTT client to its certificate."""
    conf, sources = draft.conf, one_of("distinguished_name", "subject_alternative_name")
    source = conf.take("mqtt.ssl_cert_client_id_from", sources)
    if source is None:
        return
    draft.mqtt["client_id_from"] = source
    key = "mqtt.ssl_cert_login_san_type"
    san_type = conf.take(key, one_of("dns", "ip", "email", "uri", "other_name"))
    if san_type == "other_name":
        raise conf.refusal(key, "a device could connect with another's client id")
    if san_type is not None:
        draft.mqtt["client_id_san_type"] = san_type
    if (index := conf.take("mqtt.ssl_cert_login_san_index", whole_number)) is not None:
        draft.mqtt["client_id_san_index"] = index


def _require_same_client_checks(draft: Draft) -> None:
    """Refuse if an HTTP or WebSocket listener checks certificates as Leveret would not.

    In RabbitMQ those listeners have TLS options of their own.
    """
    conf = draft.conf
    for prefix, name in (
        ("management.ssl", "https_port"),
        ("management.listener.ssl_opts", "https_port"),
        ("web_mqtt.ssl", "web_mqtts_port"),
        ("web_stomp.ssl", "web_stomps_port"),
    ):
        if not draft.has(name):
            continue
        key, is_web = f"{prefix}.fail_if_no_peer_cert", name != "https_port"
        verifies = conf.peek(f"{prefix}.verify", _VERIFY) == "verify_peer"
        authority = conf.peek(f"{prefix}.cacertfile", unquoted) if verifies else None
        is_same = is_web and verifies and authority == draft.settings.get("tls_client_ca")
        is_shared = is_same and draft.has("tls_client_certificate")
        if verifies and conf.peek(key, boolean) and not is_shared:
            raise conf.refusal(key, f"{name} would not demand a certificate of that authority")
        if is_same:
            _require_plain_verification(conf, prefix)
        protocols, protocol = draft.settings.get("tls_login_protocols"), prefix[4:-4]
        if is_web and not is_same and isinstance(protocols, list) and protocol in protocols:
            raise conf.refusal(
                f"{protocol}.ssl_cert_login",
                f"certificates that {prefix} does not verify would log in on {name} too",
            )
