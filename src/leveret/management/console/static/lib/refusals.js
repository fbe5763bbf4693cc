// The API's refusals, as sentences in the page's language.
import { t } from "./i18n.js";

const WRONG_TYPE = {
  integer: t("It must be a whole number."),
  number: t("It must be a number."),
  boolean: t("It must be true or false."),
  string: t("It must be text."),
  array: t("It must be a JSON list."),
  object: t("It must be a JSON object."),
};

const NOT_FOUND = {
  vhost: (values) => t("There is no virtual host “{name}”.", values),
  user: (values) => t("There is no user “{name}”.", values),
  queue: (values) => t("There is no queue “{name}”.", values),
  exchange: (values) => t("There is no exchange “{name}”.", values),
};

const LACKS_RIGHT = {
  configure: (values) => t("You lack the configure permission for “{name}”.", values),
  write: (values) => t("You lack the write permission for “{name}”.", values),
  read: (values) => t("You lack the read permission for “{name}”.", values),
};

const SYNTAX_FAULTS = [
  [/expected ','/, t("A comma or a closing bracket is missing.")],
  [/expected ':'/, t("A colon is missing.")],
  [/keys must be strings/, t("A key must be in quotes.")],
  [/ends too early/, t("The text ends too early.")],
  [/not UTF-8/, t("The text is not UTF-8.")],
  [/trailing characters/, t("There is more text after the end.")],
  [/JSON has no/, t("JSON has no such word.")],
];

function notJson({ line, column, problem }) {
  if (!line) return t("This is not valid JSON.");
  const [, fault = ""] = SYNTAX_FAULTS.find(([pattern]) => pattern.test(problem)) ?? [];
  const place = { line: String(line), column: String(column) };
  return `${t("This is not valid JSON at line {line}, column {column}.", place)} ${fault}`.trim();
}

const BY_CODE = {
  not_json: notJson,
  wrong_type: ({ expected }) => WRONG_TYPE[expected],
  invalid: (_, reason) => t("This value is not allowed: {reason}", { reason }),
  required: () => t("This is required."),
  too_small: (values) => t("It must be at least {min}.", values),
  too_large: (values) => t("It must be at most {max}.", values),
  too_long: (values) => t("It may have {bytes_max} bytes at most.", values),
  not_a_choice: (values) => t("It must be one of: {choices}.", values),
  invalid_pattern: () =>
    t("This is not a regular expression that the broker accepts. To match everything, write .*"),
  unknown_key: (values) => t("“{key}” is not a known key here.", values),
  unknown_parameter: (values) => t("The broker does not know the parameter “{name}”.", values),
  needs_other: (values) => t("It needs a suitable “{other}” too.", values),
  reserved_name: () => t("Names that start with amq. are reserved."),
  must_be_durable: () => t("This queue must be durable, and cannot be auto-delete."),
  masked_password: () => t("The password is hidden from you. Type it again."),
  invalid_duration: (values) =>
    t("It must be a whole number of milliseconds, from 0 to {max}.", values),
  not_base64: () => t("This is not Base64."),
  excludes_other: (values) => t("It cannot be used together with “{other}”.", values),
  invalid_uri: () =>
    t("Write it as amqp://user:password@host:port/vhost, with special characters percent-encoded."),

  not_found: (values) => NOT_FOUND[values.kind]?.(values),
  already_exists: () => t("This already exists."),
  changed: () => t("It has been changed meanwhile, so nothing was done."),
  gone: () => t("It has been deleted since this form was opened, so nothing was saved."),
  grown: () =>
    t("More would be lost than was shown, so nothing was done. Read the new count, then confirm."),
  exists_differently: (values) => t("This already exists, with another “{property}”.", values),
  access_refused: (values) =>
    values.kind === "topic"
      ? t("Your topic permission does not allow the key “{name}”.", values)
      : LACKS_RIGHT[values.right]?.(values),
  outside_vhost: (values) => t("You have no permission in the virtual host “{name}”.", values),
  internal_exchange: (values) =>
    t("Clients cannot publish to the internal exchange “{name}”.", values),
  limit_reached: (values) => t("The limit of {limit} has been reached.", values),
  queue_full: () => t("A queue is full, and takes no more."),
  publish_refused: () => t("A queue refused the message, because it is full or down."),
  refused: () => t("A queue refused the message, because it is full or down."),
  exclusive_queue: (values) => t("The queue “{name}” is exclusive to another connection.", values),
  in_use: () => t("It is in use."),
  not_empty: () => t("It is not empty."),
  protected: () => t("This virtual host is protected from deletion."),
  protected_user: (values) =>
    t("The user “{name}” is protected. Use leveretctl on a node to change it.", values),
  last_administrator: () =>
    t("No administrator would be left who can log in. Make another user one first."),
  node_down: ({ node }) =>
    node ? t("The node “{node}” is down.", { node }) : t("A node is down."),
  exists: (values) => t("“{name}” exists already.", values),
  invalid_filter: (values) => t("The filter is not valid at character {position}: {problem}", values),
  no_leader: () => t("The queue has no leader at present. Try again."),
  alarm: () => t("The broker is low on memory or disk space, and takes no messages."),
  shovel_loop: () => t("The destination is the source, so messages would go round for ever."),

  not_definitions: () =>
    t("This is not a definitions file: it lists no queues, exchanges, users or the like."),
  misspelt_section: (values) => t("The file has “{key}”. Did you mean “{likely}”?", values),
  several_vhosts: (values) =>
    t("The file is of several virtual hosts ({vhosts}). Import it into the whole broker.", values),
  needs_vhost: () => t("The file is of one virtual host. Choose that host as the scope."),
};

function byStatus(status, reason) {
  if (status === 401) return t("Your user's tags or permissions do not allow this.");
  if (status === 404) return t("It does not exist, or it has been deleted.");
  if (status === 413) return t("This is larger than the broker accepts.");
  if (status >= 500) return t("The broker cannot do this at present: {reason}", { reason });
  return t("The broker refused this: {reason}", { reason });
}

/** Translates the body of a refusal by its `code` or, if that is not known, by its HTTP status. */
export function refusalText({ code, field, parameters = {}, reason }, status = 400) {
  const sentence = BY_CODE[code]?.(parameters, reason) ?? byStatus(status, reason);
  const place = parameters.entry && [parameters.entry, field].filter(Boolean).join(", ");
  return place ? `${place}: ${sentence}` : sentence;
}

/** An error about one input. `field` is its path in the request's body, as the API names it. */
export const fieldError = (field, message) => Object.assign(new Error(message), { field });
