// The input and each output of a visitor's stream: plotted, listed or played.
import { brief, element } from "./dom.js";

const MOST_NUMBERS = 1 << 25; // for each track; what comes later is counted, but not kept
const MOST_LINES = 200;
const MOST_CURVES = 6;
const COLOURS = ["#2f62c4", "#c2571a", "#1f8a5b", "#8a4fbf", "#b3261e", "#5d6678"];

class Track {
  tokens = 0;
  length = 0;
  #numbers = new Float32Array(1024);
  #width = 1; // the numbers in one step along the time axis
  #lines = [];
  #isDue = false;

  /** `port.rate` is set for audio, and a shape that starts with null is a chunk of rows. */
  constructor(name, port) {
    this.port = port;
    this.note = element("span");
    this.canvas = element("canvas", { role: "img", ariaLabel: `A plot of ${name}` });
    this.text = element("pre", { hidden: true });
    const caption = element("figcaption", {}, element("strong", {}, name), this.note);
    this.figure = element("figure", {}, caption, this.canvas, this.text);
    this.figure.dataset.name = name;
  }

  add({ numbers, shape, data }) {
    this.tokens++;
    if (numbers) {
      const isChunk = this.port.rate || this.port.shape?.[0] === null;
      if (numbers.length) this.#width = isChunk ? numbers.length / (shape[0] ?? 1) : numbers.length;
      this.#keep(numbers);
    } else if (typeof data === "number" || typeof data === "boolean") {
      this.#keep([Number(data)]);
    } else {
      this.#lines.push(typeof data === "string" ? data : JSON.stringify(data));
      if (this.#lines.length > MOST_LINES) this.#lines.shift();
    }
    if (!this.#isDue) requestAnimationFrame(() => this.draw());
    this.#isDue = true;
  }

  #keep(numbers) {
    const needed = this.length + numbers.length;
    if (needed > MOST_NUMBERS) return;
    if (needed > this.#numbers.length) {
      const larger = new Float32Array(2 * needed);
      larger.set(this.#numbers);
      this.#numbers = larger;
    }
    this.#numbers.set(numbers, this.length);
    this.length = needed;
  }

  draw() {
    this.#isDue = false;
    this.text.hidden = !this.#lines.length;
    this.text.textContent = this.#lines.join("\n");
    this.canvas.hidden = !this.length;
    const { rate } = this.port;
    const steps = Math.floor(this.length / this.#width);
    this.note.textContent = rate ? `${(steps / rate).toFixed(2)} s at ${rate} Hz` : `${this.tokens} tokens`;
    if (!this.length) return;
    const numbers = this.#numbers.subarray(0, this.length);
    const [low, high] = rangeOf(numbers);
    if (low <= high) this.note.append(`, from ${brief(low)} to ${brief(high)}`);
    const { canvas } = this;
    canvas.width = Math.max(1, canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.max(1, canvas.clientHeight * devicePixelRatio);
    const share = (x) => (high > low ? (x - low) / (high - low) : 0.5);
    (this.#width > MOST_CURVES ? drawHeat : drawCurves)(canvas, numbers, this.#width, steps, share);
  }

  finish() {
    this.draw();
    if (!this.port.rate || !this.length) return;
    const file = wav(this.#numbers.subarray(0, this.length), this.#width, this.port.rate);
    this.figure.append(element("audio", { controls: true, src: URL.createObjectURL(file) }));
  }
}

export class Tracks {
  #input;
  #outputs;

  constructor(parent, inputName, rate, outputs) {
    for (const player of parent.querySelectorAll("audio")) URL.revokeObjectURL(player.src);
    this.#input = new Track(inputName, { rate });
    this.#outputs = new Map(Object.entries(outputs).map(([name, port]) => [name, new Track(name, port)]));
    parent.replaceChildren(...[this.#input, ...this.#outputs.values()].map((track) => track.figure));
  }

  addInput(samples) {
    this.#input.add({ numbers: samples, shape: [samples.length] });
  }

  addOutput(message) {
    this.#outputs.get(message.name).add(message);
  }

  finish() {
    const outputs = [...this.#outputs.values()];
    for (const track of [this.#input, ...outputs]) track.finish();
    return `done, with ${outputs.reduce((sum, track) => sum + track.tokens, 0)} output tokens.`;
  }
}

function rangeOf(numbers) {
  let [low, high] = [Infinity, -Infinity];
  for (const x of numbers) {
    if (x < low && x > -Infinity) low = x;
    if (x > high && x < Infinity) high = x;
  }
  return [low, high];
}

/** Each column of pixels spans its steps' extremes, so that no peak is lost. */
function drawCurves(canvas, numbers, width, steps, share) {
  const pen = canvas.getContext("2d");
  const y = (x) => 4 + (canvas.height - 8) * (1 - share(x));
  const columns = Math.min(steps, canvas.width);
  pen.lineWidth = 1.2 * devicePixelRatio;
  for (let curve = 0; curve < width; curve++) {
    pen.beginPath();
    for (let column = 0; column < columns; column++) {
      let [low, high] = [Infinity, -Infinity];
      const end = Math.floor(((column + 1) * steps) / columns);
      for (let step = Math.floor((column * steps) / columns); step < end; step++) {
        low = Math.min(low, numbers[step * width + curve]);
        high = Math.max(high, numbers[step * width + curve]);
      }
      pen.lineTo((column * canvas.width) / columns, y(low));
      pen.lineTo(((column + 1) * canvas.width) / columns, y(high));
    }
    pen.strokeStyle = COLOURS[curve];
    pen.stroke();
  }
}

function drawHeat(canvas, numbers, width, steps, share) {
  const image = new ImageData(canvas.width, canvas.height);
  for (let y = 0; y < image.height; y++) {
    const row = Math.floor(((image.height - 1 - y) * width) / image.height);
    for (let x = 0; x < image.width; x++) {
      const level = share(numbers[Math.floor((x * steps) / image.width) * width + row]);
      image.data.set([250 - 235 * level, 251 - 205 * level, 253 - 130 * level, 255], 4 * (y * image.width + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** A WAV file of 32-bit floats. */
function wav(samples, channels, rate) {
  const word = (...values) => Uint32Array.from(values);
  const half = (...values) => Uint16Array.from(values);
  const format = [word(16), half(3, channels), word(rate, 4 * channels * rate), half(4 * channels, 32)];
  const size = samples.byteLength;
  return new Blob(["RIFF", word(36 + size), "WAVEfmt ", ...format, "data", word(size), samples], { type: "audio/wav" });
}
