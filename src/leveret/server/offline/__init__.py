"""The commands that change the data directory of a cluster's node while that node is stopped."""
