"""Three programs that book every order exactly once, whenever they or the broker are killed.

    shop.db -> relay -> "orders" -> billing -> "invoices" -> bookkeeper -> ledger.db

Run one as `python pipeline.py relay`. None handles errors: it dies, and is started again.
"""

import os
import sqlite3
import sys
import time

import pika

URL = os.environ.get("AMQP_URL", "amqp://guest:guest@localhost:5672/")
SHIPPING_CENTS = 500


def open_channel():
    channel = pika.BlockingConnection(pika.URLParameters(URL)).channel()
    deduplication = {
        "x-message-deduplication": True,
        "x-deduplication-property": "message_id",
        "x-cache-ttl": 24 * 3600 * 1000,  # Longer than the relay can be down.
    }
    channel.queue_declare("orders", durable=True, arguments=deduplication)
    channel.queue_declare("invoices", durable=True)
    channel.basic_qos(prefetch_count=10)
    return channel


def publish(channel, queue, message_id, cents):
    properties = pika.BasicProperties(message_id=message_id, delivery_mode=2)
    channel.basic_publish("", queue, str(cents), properties, mandatory=True)


def relay(channel):
    """Killed between the publish and the delete, it sends an order again. The queue drops that."""
    shop = sqlite3.connect("shop.db")
    channel.confirm_delivery()  # Now a publish returns only when the order is on disk.
    while True:
        for order, cents in shop.execute("SELECT id, cents FROM outbox").fetchall():
            publish(channel, "orders", order, cents)
            with shop:
                shop.execute("DELETE FROM outbox WHERE id = ?", [order])
        channel.connection.sleep(0.01)


def billing(channel):
    """The invoice is sent and the order acknowledged together, or neither happens."""
    channel.tx_select()
    for method, properties, cents in channel.consume("orders"):
        # A fresh id, so that nothing further on could hide an order that was billed twice.
        invoice = f"{properties.message_id}/{time.time_ns()}"
        publish(channel, "invoices", invoice, int(cents) + SHIPPING_CENTS)
        channel.basic_ack(method.delivery_tag)
        channel.tx_commit()


def bookkeeper(channel):
    """Killed between the insert and the ack, it gets an invoice again. The key ignores that."""
    ledger = sqlite3.connect("ledger.db")
    for method, properties, cents in channel.consume("invoices"):
        with ledger:
            row = [properties.message_id, int(cents)]
            ledger.execute("INSERT OR IGNORE INTO invoices VALUES (?, ?)", row)
        channel.basic_ack(method.delivery_tag)


if __name__ == "__main__":
    {"relay": relay, "billing": billing, "bookkeeper": bookkeeper}[sys.argv[1]](open_channel())
