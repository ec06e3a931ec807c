// The tracks of a visitor's stream, on one time axis, with its progress and a playhead.
import { element, inSeconds } from "./dom.js";
import { Axis } from "./plot.js";
import { Track } from "./track.js";

const REDRAW_MS = 100;
const BULK_REDRAW_MS = 500; // for a file that goes faster than real time, which drawing would slow
const LEAST_LIVE_SECONDS = 5;

export class Tracks {
  #parent;
  #rate;
  #input;
  #outputs = new Map();
  #length = null; // of the source, in seconds, if it has one
  #isLive = true;
  #timer = null;
  #began = performance.now();
  #axis = new Axis(" s", 0.001);
  #bar = element("progress", { ariaLabel: "Progress" });
  #position = element("output", { ariaLive: "off" });
  #view = element("div"); // all that it shows, so that a late call cannot touch the next run's
  #resizing = new ResizeObserver(() => this.#drawSoon());

  constructor(parent, inputName, rate) {
    [this.#parent, this.#rate] = [parent, rate];
    this.#input = new Track(inputName, { dtype: "float32", shape: [null], rate }, rate);
    parent.replaceChildren(this.#view);
  }

  /** The seconds of input that were sent. */
  get sent() {
    return this.#input.seconds;
  }

  /** The seconds of input that the outputs reach, as far as they tell. */
  get answered() {
    const timed = [...this.#outputs.values()].filter((track) => track.rate);
    return timed.length ? Math.min(this.sent, Math.max(...timed.map((track) => track.seconds))) : this.sent;
  }

  get tokens() {
    return [...this.#outputs.values()].reduce((sum, track) => sum + track.tokens, 0);
  }

  show(outputs, length) {
    this.#length = length;
    this.#bar.hidden = !length;
    for (const [name, port] of Object.entries(outputs)) this.#outputs.set(name, new Track(name, port, this.#rate));
    const tracks = this.#all().sort((a, b) => !a.rate - !b.rate);
    const gauge = element("div", { className: "gauge" }, this.#position, this.#bar);
    this.#view.append(gauge, this.#axis.element, ...tracks.map((track) => track.figure));
    this.#view.onclick = (event) => this.#seek(event);
    this.#resizing.observe(this.#parent);
  }

  addInput(samples) {
    this.#input.add({ numbers: samples, shape: [samples.length] });
    this.#drawSoon();
  }

  addOutput(message) {
    this.#outputs.get(message.name).add(message);
    this.#drawSoon();
  }

  finish() {
    this.#isLive = false;
    if (!this.sent || !this.#view.isConnected) return this.discard();
    this.#bar.hidden = true;
    this.#draw();
    for (const track of this.#all()) track.finish();
    for (const player of this.#players()) {
      player.onplay = () => this.#play(player);
      player.ontimeupdate = () => this.#movePlayhead(player.currentTime);
    }
    this.#movePlayhead(0);
  }

  discard() {
    this.#resizing.disconnect();
    this.#view.remove();
    for (const player of this.#players()) URL.revokeObjectURL(player.src);
  }

  #all() {
    return [this.#input, ...this.#outputs.values()];
  }

  #players() {
    return this.#all().flatMap((track) => track.player ?? []);
  }

  #drawSoon() {
    if (this.#timer !== null) return;
    const isBulk = this.#isLive && this.sent > 1 + (performance.now() - this.#began) / 1000;
    this.#timer = setTimeout(() => this.#draw(), isBulk ? BULK_REDRAW_MS : REDRAW_MS);
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const reached = Math.max(...this.#all().map((track) => track.seconds));
    this.#axis.draw(this.#isLive ? Math.max(reached, this.#length ?? LEAST_LIVE_SECONDS) : reached || 1);
    for (const track of this.#all()) track.draw(this.#axis);
    if (!this.#isLive) return;
    this.#movePlayhead(this.answered);
    if (!this.#length) return;
    this.#bar.value = this.answered / this.#length;
    this.#position.append(` of ${inSeconds(this.#length)}`);
  }

  #movePlayhead(seconds) {
    this.#view.style.setProperty("--playhead", Math.min(1, seconds / this.#axis.span));
    this.#position.textContent = `At ${inSeconds(seconds)}`;
  }

  /** One plays at a time, as there is one playhead. */
  #play(player) {
    for (const other of this.#players()) if (other !== player) other.pause();
    const follow = () => {
      if (player.paused) return;
      this.#movePlayhead(player.currentTime);
      requestAnimationFrame(follow);
    };
    follow();
  }

  #seek({ target, offsetX }) {
    if (this.#isLive || !target.matches(".timed canvas")) return;
    const seconds = (this.#axis.span * offsetX) / target.clientWidth;
    for (const player of this.#players()) player.currentTime = seconds;
    this.#movePlayhead(seconds);
  }
}
