// Translation. The English texts are in the code, and are the keys of the other catalogues.
import { SavedStore } from "./store.js";

export const LANGUAGES = { en: "English", zh: "简体中文" };
// Control and format characters, and every space but U+0020. Emoji keep their joiners.
const INVISIBLE = /(?! |(?<=[\p{Emoji_Presentation}\ufe0f])\u200d)[\p{Cc}\p{Cf}\p{Z}]/gu;
export const chosenLanguage = new SavedStore("language");

const languageOf = (tag) => tag.split("-")[0].toLowerCase();
const wanted = [chosenLanguage.value, ...navigator.languages].map(languageOf);

export const language = wanted.find((name) => Object.hasOwn(LANGUAGES, name)) ?? "en";
export const locale =
  language === "zh" ? "zh-CN" : (navigator.languages.find((t) => languageOf(t) === "en") ?? "en");

const catalogue = new Map(Object.entries(language === "en" ? {} : await load(language)));

document.documentElement.lang = locale;
chosenLanguage.watchers.add(() => location.reload());

async function load(name) {
  try {
    return await (await fetch(new URL(`../locales/${name}.json`, import.meta.url))).json();
  } catch {
    return {};
  }
}

/** `{name}` stands for a value, and `{name|one|other}` for the word that suits that number. */
export function t(text, values = {}) {
  return fill(catalogue.get(text) ?? text, values);
}

/** The API words a finding in English, and returns its code for the other languages. */
export function findingText({ code, parameters, sentence }) {
  const text = catalogue.get(`finding:${code}`);
  return text === undefined ? sentence : fill(text, parameters);
}

/** Likewise for a condition of the broker, which has a sentence and a remedy. */
export function conditionTexts({ name, parameters, sentence, remedy }) {
  const text = catalogue.get(`condition:${name}`);
  if (text === undefined) return { sentence, remedy };
  return { sentence: fill(text, parameters), remedy: catalogue.get(`remedy:${name}`) };
}

/** Marks what would make a name look like another: stray spaces, and invisible characters. */
export function visible(name) {
  const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return String(name)
    .replace(/^ +| +$| {2,}/g, (spaces) => "␣".repeat(spaces.length))
    .replace(INVISIBLE, escaped);
}

function fill(text, values) {
  return text.replace(/\{(\w+)(?:\|([^|}]*)\|([^}]*))?\}/g, (_, name, one, other, at) => {
    const value = values[name];
    if (one !== undefined) return value === 1 ? one : other;
    if (text[at - 1] === "“") return visible(value);
    return ["number", "bigint"].includes(typeof value) ? value.toLocaleString(locale) : value;
  });
}
