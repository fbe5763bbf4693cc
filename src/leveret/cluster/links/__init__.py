"""The authenticated connections between two nodes.

Each pair of nodes has a control link, and two data links: one for forwarding and one for
replication. All three begin with the same handshake.
"""
