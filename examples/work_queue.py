"""A work queue: each job goes to one worker, and is not lost if that worker fails."""

import os

import pika

URL = os.environ.get("AMQP_URL", "amqp://guest:guest@localhost:5672/")
QUEUE = "example.thumbnails"
PHOTOS = ["beach.jpg", "city.jpg", "forest.jpg", "harbour.jpg"]


def submit_jobs(connection):
    with connection.channel() as channel:
        channel.queue_declare(QUEUE, durable=True)
        channel.confirm_delivery()  # Now a publish returns only when its job is on disk.
        for photo in PHOTOS:
            channel.basic_publish("", QUEUE, photo, pika.BasicProperties(delivery_mode=2))
            print(f"submitted {photo}")


def fail_halfway_through_a_job(connection):
    with connection.channel() as channel:
        _method, _properties, photo = channel.basic_get(QUEUE)
        print(f"a worker took {photo.decode()} and quit without acknowledging it")


def start_worker(connection, name, finished):
    def work(channel, method, _properties, photo):
        again = " (redelivered)" if method.redelivered else ""
        print(f"{name} resized {photo.decode()}{again}")
        channel.basic_ack(method.delivery_tag)  # Only now does the broker forget the job.
        finished.append(photo)

    channel = connection.channel()
    channel.basic_qos(prefetch_count=1)  # One job at a time, so that the next goes to an idle one.
    channel.basic_consume(QUEUE, work)


def main():
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        submit_jobs(connection)
        fail_halfway_through_a_job(connection)

        # Real workers are processes of their own, each calling channel.start_consuming().
        finished = []
        start_worker(connection, "worker 1", finished)
        start_worker(connection, "worker 2", finished)
        while len(finished) < len(PHOTOS):
            connection.process_data_events(time_limit=None)

        connection.channel().queue_delete(QUEUE)


if __name__ == "__main__":
    main()
