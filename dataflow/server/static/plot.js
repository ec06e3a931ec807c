// Plots of envelopes, and their axes.
import { brief, element } from "./dom.js";

const MOST_CURVES = 6;
const COLOURS = ["#2f62c4", "#c2571a", "#1f8a5b", "#8a4fbf", "#b3261e", "#5d6678"];
const GRID = "#e3e6ec";
const TICK_PIXELS = 64;
const MARGIN_PIXELS = 7; // half a label, so that each extreme lies beside its label

export class Axis {
  span = 1;
  ticks = [];
  element = element("div", { className: "axis" });
  #unit;
  #finest;

  constructor(unit, finest) {
    [this.#unit, this.#finest] = [unit, finest];
  }

  /** Run from 0 to `span`, with ticks at round numbers that have room for their labels. */
  draw(span) {
    this.span = span;
    const least = Math.max(this.#finest, (span * TICK_PIXELS) / (this.element.clientWidth || TICK_PIXELS));
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    this.ticks = Array.from({ length: Math.floor(span / step) + 1 }, (_, at) => Number((at * step).toPrecision(12)));
    this.element.replaceChildren(...this.ticks.map((tick) => this.#label(tick)));
  }

  #label(tick) {
    const label = element("span", {}, `${tick}${this.#unit}`);
    label.style.left = `${(100 * tick) / this.span}%`;
    return label;
  }
}

export class Plot {
  #scale = element("div", { className: "scale" });

  constructor(name) {
    this.canvas = element("canvas", { role: "img", ariaLabel: `A plot of ${name}` });
    this.element = element("div", { className: "plot" }, this.#scale, this.canvas);
  }

  /** `rate` is the envelope's steps in one unit of the axis. Returns words on how to read it. */
  draw(envelope, axis, rate) {
    const { canvas } = this;
    const { low, high, width } = envelope;
    canvas.width = Math.max(1, canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.max(1, canvas.clientHeight * devicePixelRatio);
    const pen = canvas.getContext("2d");
    pen.fillStyle = GRID;
    for (const tick of axis.ticks) pen.fillRect(Math.round((canvas.width * tick) / axis.span), 0, 1, canvas.height);
    const steps = (axis.span * rate) / canvas.width;
    const rangeAt = (lane, x) => envelope.range(lane, x * steps, (x + 1) * steps);
    const share = (value) => (high > low ? (value - low) / (high - low) : 0.5);
    const isHeat = width > MOST_CURVES;
    (isHeat ? drawHeat : drawCurves)(pen, envelope.lanes, rangeAt, share);
    const values = high > low ? [high, low] : high === low ? [low] : [];
    const labels = isHeat ? [`[${width - 1}]`, "[0]"] : values.map(brief);
    this.#scale.replaceChildren(...labels.map((label) => element("span", {}, label)));
    return values.length ? `from ${brief(low)} to ${brief(high)}${isHeat ? " (darkest)" : ""}` : "";
  }
}

function drawCurves(pen, lanes, rangeAt, share) {
  const { width, height } = pen.canvas;
  const [margin, thickness] = [MARGIN_PIXELS * devicePixelRatio, 1.4 * devicePixelRatio];
  const y = (value) => margin + (height - 2 * margin) * (1 - share(value));
  for (let lane = 0; lane < lanes; lane++) {
    pen.fillStyle = COLOURS[lane];
    let before = null;
    for (let x = 0; x < width; x++) {
      const [low, high] = rangeAt(lane, x);
      if (low <= high) {
        // Each column reaches to the one before, so that the curve is unbroken.
        const [top, bottom] = [y(Math.max(high, before?.low ?? high)), y(Math.min(low, before?.high ?? low))];
        pen.fillRect(x, top - thickness / 2, 1, bottom - top + thickness);
      }
      before = low <= high ? { low, high } : null;
    }
  }
}

function drawHeat(pen, lanes, rangeAt, share) {
  const { width, height } = pen.canvas;
  const image = new ImageData(width, height);
  for (let x = 0; x < width; x++) {
    const levels = Array.from({ length: lanes }, (_, lane) => rangeAt(lane, x)[1]);
    for (let y = 0; y < height; y++) {
      const [first, next] = [height - 1 - y, height - y].map((row) => Math.floor((row * lanes) / height));
      const value = next > first + 1 ? Math.max(...levels.slice(first, next)) : levels[first];
      if (value === -Infinity) continue;
      const level = share(value);
      image.data.set([250 - 235 * level, 251 - 205 * level, 253 - 130 * level, 255], 4 * (y * width + x));
    }
  }
  pen.putImageData(image, 0, 0);
}
