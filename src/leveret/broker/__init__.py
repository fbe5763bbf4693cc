"""The broker's core, which knows no protocol and no socket.

Imports point down this list:

- `broker.py`: one broker, made of the parts below.
- `inspection`: browsing, moving and diagnosing messages, for operators.
- `session`: clients and their channels, which protocols call.
- `definitions`: virtual hosts and policies; declaring and deleting.
- `routing`: exchanges, and the way from an exchange to queues.
- `queue`: a queue and its features.
- `access`: users, passwords and permissions.
- `events`: who has changed or destroyed what, for the log and the audit log.
- The other files of this folder: errors, limits, stored records and the like.
"""
