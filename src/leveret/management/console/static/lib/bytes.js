// Decodes message bodies, and formats them as text or as a hex dump.

const ROW_BYTES = 16;

export const utf8 = (text) => new TextEncoder().encode(text);

export const toBase64 = (text) => btoa(String.fromCharCode(...utf8(text)));

export function fromBase64(text) {
  const characters = atob(text);
  return new Uint8Array(characters.length).map((_, at) => characters.charCodeAt(at));
}

export const bytesOf = ({ payload, payload_encoding }) =>
  payload_encoding === "string" ? utf8(payload) : fromBase64(payload);

const hex = (number, digits) => number.toString(16).padStart(digits, "0");

export const toHex = (bytes) => Array.from(bytes, (byte) => hex(byte, 2)).join(" ");

export const newId = () => toHex(crypto.getRandomValues(new Uint8Array(16))).replaceAll(" ", "");

export function hexDump(bytes) {
  const rows = [];
  for (let at = 0; at < bytes.length; at += ROW_BYTES) {
    const row = bytes.subarray(at, at + ROW_BYTES);
    const letters = String.fromCharCode(...row).replace(/[^ -~]/g, ".");
    rows.push(`${hex(at, 8)}  ${toHex(row).padEnd(3 * ROW_BYTES)} ${letters}`);
  }
  return rows.join("\n");
}

export function saveFile(name, content) {
  const url = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
