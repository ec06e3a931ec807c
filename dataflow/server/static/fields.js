// Fields for numbers and truth values. A value is checked here, as the server would end the stream.
import { element } from "./dom.js";

const LARGEST = { float16: 65504, float32: 3.4028234e38 };
const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

/** A reader turns text into `{ value }`, or into `{ problem }`, which says what to enter. */
export function wholeNumbers(low, high) {
  return (text) => {
    const value = DECIMAL.test(text) ? Number(text) : NaN;
    if (Number.isInteger(value) && low <= value && value <= high) return { value };
    const isWide = high - low > 1e9 && !Number.isInteger(value);
    return { problem: `Enter a whole number${isWide ? "" : ` from ${low} to ${high}`}.` };
  };
}

function realNumbers(largest) {
  return (text) => {
    if (/^-?Infinity$/.test(text)) return { value: text }; // JSON has no such number
    if (!DECIMAL.test(text)) return { problem: "Enter a number, such as 0.5." };
    const value = Number(text);
    return Math.abs(value) <= largest ? { value } : { problem: "Enter a smaller number." };
  };
}

function readerFor(dtype) {
  const [, unsigned, bits] = dtype.match(/^(u?)int(\d+)$/) ?? [];
  if (!bits) return realNumbers(LARGEST[dtype] ?? Number.MAX_VALUE);
  const count = 2 ** Math.min(53, unsigned ? bits : bits - 1); // as far as JavaScript is exact
  return wholeNumbers(unsigned ? 0 : -count, count - 1);
}

export class NumberField {
  #read;
  #onChange;
  #accepted;
  #input;
  #message = element("span", { className: "error", role: "alert" });

  /** `onChange` gets each new value that is valid. */
  constructor(label, text, read, onChange) {
    [this.#accepted, this.#read, this.#onChange] = [text, read, onChange];
    // Not type="number", which shows text that it then reports as empty.
    this.#input = element("input", { value: text, size: 9, spellcheck: false });
    this.#input.oninput = () => this.#check();
    this.#input.onchange = () => this.commit();
    const labelled = element("label", {}, `${label} `, this.#input);
    this.element = element("span", { className: "field" }, labelled, this.#message);
  }

  /** Take what is typed, if it is valid, and return whether it is. */
  commit() {
    const { text, value, problem } = this.#check();
    if (value !== undefined) {
      this.#accepted = text;
      this.#onChange(value);
    }
    return !problem;
  }

  #check() {
    const text = this.#input.value.trim();
    const { value, problem } = text === this.#accepted ? {} : this.#read(text);
    this.#message.textContent = problem ? `${problem} Until then it is ${this.#accepted}.` : "";
    this.#input.ariaInvalid = Boolean(problem);
    return { text, value, problem };
  }
}

class Checkbox {
  constructor(label, checked, onChange) {
    const input = element("input", { type: "checkbox", checked, onchange: () => onChange(input.checked) });
    this.element = element("label", {}, input, ` ${label}`);
  }

  commit() {
    return true;
  }
}

export function parameterField(name, dtype, value, onChange) {
  if (dtype === "bool") return new Checkbox(name, value, onChange);
  const isNarrow = dtype in LARGEST && typeof value === "number"; // so 0.1 came as 0.10000000149
  const text = String(isNarrow ? Number(value.toPrecision(7)) : value);
  return new NumberField(name, text, readerFor(dtype), onChange);
}
