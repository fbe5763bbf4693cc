"""A service that uses pika: it cancels an order that is not paid within 15 minutes."""

import pika

PAYMENT_WINDOW_MS = 15 * 60 * 1000


class Shop:
    def __init__(self, amqp_url):
        self.orders = {}
        self._parameters = pika.URLParameters(amqp_url)
        self._connect()

    def place(self, order):
        self.orders[order] = "placed"
        try:
            self._start_waiting(order)
        except pika.exceptions.AMQPConnectionError:
            self._connect()
            self._start_waiting(order)

    def pay(self, order):
        self.orders[order] = "paid"

    def cancel_overdue(self):
        while (delivery := self._channel.basic_get("orders.due"))[0]:
            method, _, body = delivery
            if self.orders[body.decode()] != "paid":
                self.orders[body.decode()] = "cancelled"
            self._channel.basic_ack(method.delivery_tag)

    def close(self):
        if self._connection.is_open:
            self._connection.close()

    def _connect(self):
        self._connection = pika.BlockingConnection(self._parameters)
        self._channel = self._connection.channel()
        self._channel.confirm_delivery()
        self._channel.queue_declare("orders.due", durable=True)
        arguments = {
            "x-message-ttl": PAYMENT_WINDOW_MS,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": "orders.due",
        }
        self._channel.queue_declare("orders.waiting", durable=True, arguments=arguments)

    def _start_waiting(self, order):
        persistent = pika.BasicProperties(delivery_mode=2)
        self._channel.basic_publish("", "orders.waiting", order, persistent)
