"""Where a node's etcd listens: on the two ports after its cluster port."""


def client_url(host: str, cluster_port: int) -> str:
    return _url(host, cluster_port + 1)


def peer_url(host: str, cluster_port: int) -> str:
    return _url(host, cluster_port + 2)


def _url(host: str, port: int) -> str:
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
