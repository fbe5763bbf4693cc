// JSON that keeps every digit: JavaScript's numbers would round a 64-bit id.

const TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;
const INDENT_MAX = 32;

export function parseJson(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) => {
    const isLong = typeof value === "number" && !Number.isSafeInteger(value);
    return isLong && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
  });
}

export function toJson(value) {
  return JSON.stringify(value, (_, inner) =>
    typeof inner === "bigint" ? JSON.rawJSON(String(inner)) : inner,
  );
}

export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** Valid JSON laid out on lines, as pairs of a text and its kind. No token is rewritten. */
export function prettyTokens(text) {
  const tokens = text.match(TOKEN);
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, INDENT_MAX))}`;
  return tokens.map((token, index) => {
    if (token === "{" || token === "[") {
      depth += 1;
      return [token + newLine()];
    }
    if (token === "}" || token === "]") {
      depth -= 1;
      return [newLine() + token];
    }
    if (token === ",") return [token + newLine()];
    if (token === ":") return [": "];
    if ("{[".includes(token[0])) return [token[0] + token.at(-1)];
    if (token[0] !== '"') return [token, "literal"];
    return [token, tokens[index + 1] === ":" ? "key" : "string"];
  });
}
