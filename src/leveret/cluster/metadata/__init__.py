"""A client of etcd's JSON gateway, and this node's copy of the cluster's keys."""
