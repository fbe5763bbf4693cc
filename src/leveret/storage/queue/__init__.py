"""One queue's messages, in memory and on disk. Start at `backlog` and `subqueue`."""
