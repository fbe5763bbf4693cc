"""Everything that a node keeps on disk: its queues' messages and its definitions.

A change is appended to the *journal*, one write-ahead log for the whole node. A *checkpoint* later
copies the messages that remain to *segment* files and the rest of the state to the *catalog*, a
SQLite file, and so frees the journal. A queue's messages are its *backlog*, made of FIFO
*subqueues* in which each message has a numbered *position*. A message is *live* while it is ready
or taken by a consumer, and *removed* once it is gone for good, for whatever reason.

From the top down: `repair`, `backup` and `store`; `checkpoint` and `recovery`; `replica`; `queue`;
`journal` and `segments`; `catalog`; and the other modules of this folder. docs/storage.md describes
the format.
"""
