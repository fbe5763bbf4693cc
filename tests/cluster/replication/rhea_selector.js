// Prints the body of each message that matches a selector, and exits after a number of them.
const rhea = require("rhea");

const [url, address, selector, count] = process.argv.slice(2);
const { hostname: host, port, username, password } = new URL(url);
const connection = rhea.connect({ host, port, username, password, reconnect: false });
const receiver = connection.open_receiver({
  source: { address, filter: rhea.filter.selector(selector) },
});

let left = Number(count);
receiver.on("message", ({ message }) => {
  console.log(message.body);
  if (--left === 0) setImmediate(() => connection.close());
});
