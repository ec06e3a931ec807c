// One input or output of a visitor's stream: plotted, listed or played.
import { element, inSeconds } from "./dom.js";
import { Envelope } from "./envelope.js";
import { Axis, Plot } from "./plot.js";

const MOST_PLAYED = 1 << 27; // numbers; that is over two hours of mono at 16 kHz
const MOST_LINES = 200;
const LEAST_AUDIO_RATE = 3000;
const MOST_CHANNELS = 8;
export const FULL_SCALES = { float16: 1, float32: 1, float64: 1, int16: 2 ** 15, int32: 2 ** 31 };

const product = (sizes) => sizes.reduce((a, b) => a * b, 1);

/** A port's sample rate. A token of floats that has one for each new sample of input is audio too. */
function sampleRate({ rate, step_rate, dtype, shape }, inputRate) {
  if (rate || !step_rate || !shape || !dtype.startsWith("float")) return rate;
  const size = product(shape);
  return size > MOST_CHANNELS && shape.includes(size) && Math.round(size * step_rate) === inputRate ? inputRate : null;
}

export class Track {
  tokens = 0;
  player = null;
  #port;
  #sampleRate;
  #envelope = null;
  #lines = [];
  #audio = [];
  #kept = 0;
  #isCut = false;
  #plot;
  #ownAxis = new Axis("", 1);
  #note = element("span");
  #text = element("pre", { hidden: true });

  constructor(name, port, inputRate) {
    this.#port = port;
    this.#sampleRate = sampleRate(port, inputRate);
    /** Its steps in a second, or null if the graph does not tell. Then it has an axis of its own. */
    this.rate = this.#sampleRate ?? port.step_rate ?? null;
    this.#plot = new Plot(name);
    const caption = element("figcaption", {}, element("strong", {}, name), this.#note);
    const parts = [caption, this.#ownAxis.element, this.#plot.element, this.#text];
    this.figure = element("figure", { className: this.rate ? "timed" : "" }, ...parts);
    this.figure.dataset.name = name;
  }

  get seconds() {
    return this.rate && this.#envelope ? this.#envelope.steps / this.rate : 0;
  }

  add({ numbers, shape, data }) {
    this.tokens++;
    if (numbers) {
      if (numbers.length) this.#addSteps(...asSteps(numbers, shape, this.#timeAxis(shape)));
    } else if (typeof data === "number" || typeof data === "boolean") {
      this.#addSteps(Float32Array.of(data), 1);
    } else {
      this.#lines.push(typeof data === "string" ? data : JSON.stringify(data));
      if (this.#lines.length > MOST_LINES) this.#lines.shift();
    }
  }

  draw(timeAxis) {
    const envelope = this.#envelope;
    const notes = [this.#sampleRate ? `${inSeconds(this.seconds)} at ${this.rate} Hz` : `${this.tokens} tokens`];
    this.#text.hidden = !this.#lines.length;
    this.#text.textContent = this.#lines.join("\n");
    this.#plot.element.hidden = !envelope;
    this.#ownAxis.element.hidden = !envelope || Boolean(this.rate);
    if (envelope && !this.rate) this.#ownAxis.draw(envelope.steps);
    if (envelope) notes.push(this.#plot.draw(envelope, this.rate ? timeAxis : this.#ownAxis, this.rate ?? 1));
    if (envelope && !this.rate) notes.push("in order, as the graph does not tell their times");
    if (envelope?.notFinite) notes.push(`${envelope.notFinite} NaN or infinite`);
    if (this.tokens > MOST_LINES && this.#lines.length === MOST_LINES) notes.push(`the last ${MOST_LINES} shown`);
    if (this.#isCut) notes.push(`the player has only the first ${inSeconds(this.#kept / envelope.width / this.rate)}`);
    this.#note.textContent = notes.filter(Boolean).join(", ");
  }

  /** Add a player, if it is audio. */
  finish() {
    if (!this.#kept) return;
    const file = wav(this.#audio.splice(0), this.#kept, this.#envelope.width, this.rate);
    this.player = this.figure.appendChild(element("audio", { controls: true, src: URL.createObjectURL(file) }));
  }

  /** The axis of a token along which time runs, or -1 if the whole token is one step. */
  #timeAxis(shape) {
    const varying = this.#port.shape?.indexOf(null) ?? -1;
    return varying < 0 && this.#sampleRate ? shape.indexOf(Math.max(...shape)) : varying;
  }

  #addSteps(numbers, width) {
    (this.#envelope ??= new Envelope(width)).add(numbers, width);
    const fullScale = FULL_SCALES[this.#port.dtype];
    if (!(fullScale && this.#sampleRate >= LEAST_AUDIO_RATE && width <= MOST_CHANNELS)) return;
    this.#isCut ||= this.#kept + numbers.length > MOST_PLAYED;
    if (this.#isCut) return;
    this.#audio.push(fullScale === 1 ? numbers : numbers.map((x) => x / fullScale));
    this.#kept += numbers.length;
  }
}

/** A token's numbers with time as the outer axis, and how many make one step. */
function asSteps(numbers, shape, axis) {
  if (axis < 0) return [numbers, numbers.length];
  const [steps, outer] = [shape[axis], product(shape.slice(0, axis))];
  const width = numbers.length / steps;
  if (outer === 1) return [numbers, width];
  const inner = width / outer;
  const moved = numbers.map((_, at) => {
    const [step, column] = [Math.floor(at / width), at % width];
    return numbers[(Math.floor(column / inner) * steps + step) * inner + (column % inner)];
  });
  return [moved, width];
}

/** A WAV file of 32-bit floats. */
function wav(chunks, count, channels, rate) {
  const word = (...values) => Uint32Array.from(values);
  const half = (...values) => Uint16Array.from(values);
  const format = [word(16), half(3, channels), word(rate, 4 * channels * rate), half(4 * channels, 32)];
  const header = ["RIFF", word(36 + 4 * count), "WAVEfmt ", ...format, "data", word(4 * count)];
  return new Blob(header.concat(chunks), { type: "audio/wav" });
}
