"""Tracks which nodes are in the cluster, which are reachable, and whether this one may route.

`members.py` is the interface for the rest of the node. A peer is *live* while it has a lease in the
metadata store, and *up* while this node has a control link to it. One run of a node's process is a
*boot*.

A node that may have missed a binding must not route. After a short time out of touch it makes
publishers wait (`publish_hold`). After a long time it *pauses*: it closes its clients' connections
until it has caught up (`routing_lease`).
"""
