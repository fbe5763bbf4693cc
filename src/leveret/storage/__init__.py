"""Everything that a node keeps on disk: its queues' messages and its definitions.

From the top down: `repair`, `backup` and `store`; `checkpoint` and `recovery`; `replica`; `queue`;
`journal` and `segments`; `catalog`; and the other modules of this folder. docs/storage.md describes
the format.
"""
