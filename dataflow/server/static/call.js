// A stream as a call: the words of both sides, and the answer, which is played as it comes.
import { element } from "./dom.js";
import { FULL_SCALES } from "./track.js";

const MOST_TURNS = 200;
const LEAD_SECONDS = 0.03; // so that the start of a sound is not already past

/** The name of an output of mono audio that the graph itself interrupts, if there is one. */
export function answerOf({ interrupts, outputs }) {
  const isAudio = ({ rate, dtype, shape }) => rate && FULL_SCALES[dtype] && shape?.length === 1;
  return Object.values(interrupts).flat().find((name) => isAudio(outputs[name]));
}

/** Plays chunks end to end. They come faster than they are heard, so it holds the rest of a reply. */
class Speaker {
  #context = new AudioContext();
  #queued = new Set();
  #until = 0;
  #onChange;

  constructor(onChange) {
    this.#onChange = this.#context.onstatechange = onChange;
  }

  get isPlaying() {
    return this.#queued.size > 0;
  }

  /** A browser lets a page make no sound before a click, and dropping a file is none. */
  get isMuted() {
    return this.#context.state === "suspended" && !navigator.userActivation?.hasBeenActive;
  }

  resume() {
    this.#context.resume();
  }

  play(samples, sampleRate) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate });
    buffer.copyToChannel(samples, 0);
    const sound = new AudioBufferSourceNode(this.#context, { buffer });
    sound.connect(this.#context.destination);
    sound.onended = () => this.#queued.delete(sound) && this.#onChange();
    this.#until = Math.max(this.#until, this.#context.currentTime + LEAD_SECONDS);
    sound.start(this.#until);
    this.#until += buffer.duration;
    this.#queued.add(sound);
    this.#onChange();
  }

  silence() {
    for (const sound of this.#queued) sound.stop();
    this.#queued.clear();
    this.#until = 0;
    this.#onChange();
  }

  close() {
    this.silence();
    if (this.#context.state !== "closed") this.#context.close();
  }
}

/** It has the methods of `Tracks`, and takes their place. */
export class Call {
  sent = 0;
  #model;
  #rate;
  #answer;
  #ofAnswer; // the outputs that stop when it does
  #speaker = new Speaker(() => this.#showState());
  #over = new AbortController();
  #open = null; // the turn that further words of its output join
  #state = element("span", { className: "call-state", role: "status" });
  #level = element("meter", { ariaLabel: "Your level" });
  #button = element("button", { type: "button" }, "Interrupt");
  #gauge = element("div", { className: "gauge" }, this.#state, "You", this.#level, this.#button);
  #transcript = element("div", { className: "transcript", role: "log" });
  #view = element("div");

  constructor(parent, model, rate, interrupt) {
    [this.#model, this.#rate, this.#answer] = [model, rate, answerOf(model)];
    const parts = Object.entries(model.interrupts).filter(([, outputs]) => outputs.includes(this.#answer));
    this.#ofAnswer = parts.flatMap(([, outputs]) => outputs);
    this.#button.onclick = () => parts.forEach(([node]) => interrupt(node));
    document.addEventListener("click", () => this.#speaker.resume(), { signal: this.#over.signal });
    parent.replaceChildren(this.#view);
  }

  get answered() {
    return this.sent;
  }

  show() {
    this.#view.append(this.#gauge, this.#transcript);
    this.#showState();
  }

  addInput(samples) {
    this.sent += samples.length / this.#rate;
    this.#level.value = Math.sqrt(samples.reduce((peak, x) => Math.max(peak, Math.abs(x)), 0));
  }

  addOutput({ name, numbers, data }) {
    if (this.#over.signal.aborted) return;
    if (name === this.#answer && numbers.length) {
      const { dtype, rate } = this.#model.outputs[name];
      this.#speaker.play(numbers.map((x) => x / FULL_SCALES[dtype]), rate);
    } else if (typeof data === "string") {
      this.#addWords(name, data);
    }
  }

  /** These outputs were interrupted, so what has come of them and is not yet heard must go. */
  cut(outputs) {
    if (!outputs.includes(this.#answer)) return;
    if (this.#speaker.isPlaying) {
      [...this.#transcript.querySelectorAll(".answer")].at(-1)?.append(element("em", {}, "interrupted"));
    }
    this.#speaker.silence();
    this.#open = null;
  }

  finish() {
    if (this.#over.signal.aborted) return;
    this.#over.abort();
    this.#speaker.close();
    this.#gauge.remove();
  }

  discard() {
    this.finish();
    this.#view.remove();
  }

  #addWords(name, text) {
    const list = this.#transcript;
    const isAtEnd = list.scrollTop + list.clientHeight >= list.scrollHeight - 20;
    if (this.#open?.dataset.name !== name) {
      const className = this.#ofAnswer.includes(name) ? "turn answer" : "turn";
      this.#open = list.appendChild(element("p", { className }, element("strong", {}, name)));
      this.#open.dataset.name = name;
      if (list.childElementCount > MOST_TURNS) list.firstChild.remove();
    }
    this.#open.append(` ${text}`);
    if (isAtEnd) list.scrollTop = list.scrollHeight;
  }

  #showState() {
    const { isPlaying, isMuted } = this.#speaker;
    this.#state.textContent = isMuted ? "Click the page to hear the answer" : isPlaying ? "Answering" : "Listening";
    this.#state.classList.toggle("answering", isPlaying);
    this.#button.disabled = !isPlaying;
  }
}
