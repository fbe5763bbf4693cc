"""The metadata store on etcd, reached through etcd's JSON gateway."""
