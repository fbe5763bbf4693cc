// Usage: node rhea_round_trip.js SENDER_PORT RECEIVER_PORT QUEUE
// A server answers each request in a queue, and a client prints the answers that it gets, as JSON.
const rhea = require("rhea");

const [senderPort, receiverPort, queue] = process.argv.slice(2);
const BODIES = ["text", { nested: [1, true, null] }, "large ".repeat(100_000)];

function connect(port) {
  const container = rhea.create_container();
  const login = { username: "guest", password: "guest" };
  return container.connect({ host: "127.0.0.1", port: Number(port), reconnect: false, ...login });
}

const server = connect(receiverPort);
server.open_receiver(queue).on("message", ({ message }) => {
  const { reply_to: to, message_id: correlation_id, body } = message;
  server.send({ to, correlation_id, body });
});

const client = connect(senderPort);
const answers = [];
const inbox = client.open_receiver({ source: { dynamic: true } });
inbox.on("receiver_open", () => {
  const sender = client.open_sender(queue);
  sender.once("sendable", () => {
    const reply_to = inbox.source.address;
    BODIES.forEach((body, message_id) => sender.send({ message_id, reply_to, durable: true, body }));
  });
});
inbox.on("message", ({ message: { correlation_id: id, body } }) => {
  answers.push([id, JSON.stringify(body) === JSON.stringify(BODIES[id])]);
  if (answers.length < BODIES.length) return;
  console.log(JSON.stringify(answers));
  client.close();
  server.close();
});
