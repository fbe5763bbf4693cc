"""Runs pipeline.py on a broker of its own, kills them all at random, and checks the books."""

import contextlib
import os
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pipeline import SHIPPING_CENTS

PIPELINE = Path(__file__).resolve().with_name("pipeline.py")
COMMANDS = {
    "broker": ["-m", "leveret", "serve"],
    "relay": [PIPELINE, "relay"],
    "billing": [PIPELINE, "billing"],
    "bookkeeper": [PIPELINE, "bookkeeper"],
}
VICTIMS = [*COMMANDS] * 2
ORDERS_PER_KILL = 50
PRICES = [random.randrange(100, 10_000) for _ in range(ORDERS_PER_KILL * (len(VICTIMS) + 1))]


with socket.create_server(("127.0.0.1", 0)) as probe:
    HOST, PORT = probe.getsockname()
ENVIRONMENT = os.environ | {
    "LEVERET_DATA_DIR": "data",
    "LEVERET_AMQP_PORT": str(PORT),
    "LEVERET_HTTP_PORT": "0",
    "LEVERET_METRICS_PORT": "off",
    "AMQP_URL": f"amqp://guest:guest@{HOST}:{PORT}/",
}


def start(command):
    with Path("log").open("a") as log:
        return subprocess.Popen([sys.executable, *command], env=ENVIRONMENT, stdout=log, stderr=log)


def broker_is_up():
    with socket.socket() as probe:
        return probe.connect_ex((HOST, PORT)) == 0


def take_orders(shop, count):
    """An order and its message are written in one transaction, so neither can be lost alone."""
    with shop:
        (taken,) = shop.execute("SELECT count(*) FROM orders").fetchone()
        for row in list(enumerate(PRICES))[taken : taken + count]:
            shop.execute("INSERT INTO orders VALUES (?, ?)", row)
            shop.execute("INSERT INTO outbox VALUES (?, ?)", row)


def books(ledger):
    return ledger.execute("SELECT count(*), sum(cents) FROM invoices").fetchone()


def run_until(count, ledger, processes):
    """Start whatever is not running, until that many invoices are booked."""
    deadline = time.monotonic() + 60
    while books(ledger)[0] < count:
        assert time.monotonic() < deadline, Path("log").read_text()
        for name, command in COMMANDS.items():
            is_running = name in processes and processes[name].poll() is None
            if not is_running and (name == "broker" or broker_is_up()):
                processes[name] = start(command)
        time.sleep(0.005)


def main(shop, ledger, processes):
    shop.execute("CREATE TABLE orders (id TEXT PRIMARY KEY, cents INTEGER)")
    shop.execute("CREATE TABLE outbox (id TEXT PRIMARY KEY, cents INTEGER)")
    ledger.execute("CREATE TABLE invoices (id TEXT PRIMARY KEY, cents INTEGER)")
    for number, victim in enumerate(random.sample(VICTIMS, len(VICTIMS))):
        take_orders(shop, ORDERS_PER_KILL)
        run_until(number * ORDERS_PER_KILL + random.randint(1, 10), ledger, processes)
        processes[victim].kill()
        processes[victim].wait()
        print(f"killed the {victim}")
    take_orders(shop, ORDERS_PER_KILL)
    run_until(len(PRICES), ledger, processes)

    expected = len(PRICES), sum(PRICES) + len(PRICES) * SHIPPING_CENTS
    assert books(ledger) == expected, f"booked {books(ledger)}, expected {expected}"
    print(f"{len(PRICES)} orders, each booked once")


def open_database(name):
    database = sqlite3.connect(name)
    database.execute("PRAGMA journal_mode = WAL")  # So that reading holds up no writer.
    return database


if __name__ == "__main__":
    running = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            main(open_database("shop.db"), open_database("ledger.db"), running)
        finally:
            for process in running.values():
                process.kill()
                process.wait()
