"""RabbitMQ's other files beside rabbitmq.conf. They are not translated, but can overrule it."""

import re
from pathlib import Path

from leveret.cli.conf.draft import Draft
from leveret.cli.conf.reader import RabbitConf, read_text
from leveret.cli.errors import CommandError

_ERLANG_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|%.*')
_SHELL_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|#.*')
_ERLANG_ACCESS = re.compile(
    r"\b\w*(?:auth_|_auth|loopback|anonymous|default_(?:user|pass|perm)|definitions|listeners?"
    r"|ssl_|(?:tcp|ssl)_config|proxy_protocol|trust_store|allow_origins)\w*"
)
_SHELL_ACCESS = re.compile(r"\w*(?:NODE_IP_ADDRESS|DEFAULT_USER|DEFAULT_PASS|CONFIG_FILE)\w*")
_FILES = {
    "advanced.config": (_ERLANG_COMMENT, [_ERLANG_ACCESS]),
    "rabbitmq.config": (_ERLANG_COMMENT, [_ERLANG_ACCESS]),
    "rabbitmq-env.conf": (_SHELL_COMMENT, [_SHELL_ACCESS, _ERLANG_ACCESS]),  # It has -rabbit too.
}


def require_no_overrides(draft: Draft) -> None:
    """Refuse if one of those files may decide who gets in."""
    for name, (comment, patterns) in _FILES.items():
        for path in _beside(draft.conf, name):
            text = comment.sub(r"\1", read_text(path))
            if found := next(filter(None, (each.search(text) for each in patterns)), None):
                raise CommandError(
                    f"{path} sets {found[0]}, which may decide who gets in, and that file cannot "
                    "be translated. Copy rabbitmq.conf to another directory, and add the key there"
                )
            if re.search(r"\w", text):
                draft.notes.append(f"{path} is not translated.")


def is_disabled(source: RabbitConf, plugin: str) -> bool:
    """Whether `enabled_plugins` is there, and names neither the plugin nor one that needs it."""
    texts = [read_text(path) for path in _beside(source, "enabled_plugins")]
    return bool(texts) and all(plugin not in _ERLANG_COMMENT.sub("", text) for text in texts)


def _beside(source: RabbitConf, name: str) -> list[Path]:
    folders = [path.absolute().parent for path in source.files]
    homes = [each.parent if each.name.endswith("conf.d") else each for each in folders]
    return [home / name for home in dict.fromkeys(homes) if (home / name).exists()]
