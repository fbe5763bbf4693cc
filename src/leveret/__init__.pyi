from leveret.embedding import Broker as Broker

__version__: str
RABBITMQ_LEVEL: str
