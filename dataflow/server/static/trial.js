// A visitor's own stream, from a file or the microphone.
import { byId, element } from "./dom.js";
import { Connection } from "./connection.js";
import { Tracks } from "./tracks.js";

const CHUNK_SECONDS = 0.1;
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Trial {
  #token;
  #name;
  #model;
  #input;
  #parameters = {};
  #connection = null;
  #turn = 0; // each new source takes over from the one before

  constructor(token) {
    this.#token = token;
    byId("choose").onclick = () => byId("file").click();
    byId("file").onchange = ({ target }) => {
      if (target.files[0]) this.#attempt(this.#playFile.bind(this, target.files[0]));
      target.value = "";
    };
    byId("microphone").onclick = () => this.#attempt(this.#listen.bind(this));
    byId("stop").onclick = () => this.#connection?.end();
    document.ondragover = (event) => {
      event.preventDefault();
      byId("drop").classList.add("over");
    };
    document.ondragleave = () => byId("drop").classList.remove("over");
    document.ondrop = (event) => {
      event.preventDefault();
      byId("drop").classList.remove("over");
      const [file] = event.dataTransfer.files;
      if (file && this.#input) this.#attempt(this.#playFile.bind(this, file));
    };
  }

  /** Show the controls for a model. */
  offer(name, model) {
    this.#takeTurn();
    const inputs = Object.entries(model.inputs);
    this.#name = name;
    this.#model = model;
    this.#input = inputs.length === 1 && inputs[0][1].pcm ? inputs[0] : null;
    this.#parameters = {};
    byId("no-audio").hidden = Boolean(this.#input);
    byId("audio-controls").hidden = !this.#input;
    byId("rate-label").hidden = Boolean(this.#input?.[1].rate);
    const numbers = Object.entries(model.values).filter(([, value]) => typeof value === "number");
    byId("parameters").replaceChildren(...numbers.map((entry) => this.#field(...entry)));
    byId("tracks").replaceChildren();
    say("");
  }

  #field(name, value) {
    const input = element("input", { type: "number", step: "any", name });
    input.value = Number.isInteger(value) ? value : Number(value.toPrecision(7));
    input.onchange = () => {
      if (!Number.isFinite(input.valueAsNumber)) return;
      this.#parameters[name] = input.valueAsNumber;
      this.#connection?.set({ [name]: input.valueAsNumber });
    };
    return element("label", {}, `${name} `, input);
  }

  #takeTurn() {
    this.#connection?.abandon();
    this.#connection = null;
    byId("stop").hidden = true;
    return ++this.#turn;
  }

  async #attempt(source) {
    const turn = this.#takeTurn();
    const rate = this.#input[1].rate ?? byId("rate").valueAsNumber;
    try {
      const summary = await source(rate, (title) => this.#connect(turn, rate, title));
      if (turn === this.#turn) say(summary);
    } catch (error) {
      if (turn === this.#turn) say(error.message, true);
    }
    if (turn === this.#turn) this.#takeTurn();
  }

  async #connect(turn, rate, title) {
    if (turn !== this.#turn) throw new Error("another source has taken over");
    const tracks = new Tracks(byId("tracks"), this.#input[0], rate, this.#model.outputs);
    const start = { encoding: "f32le", rate, parameters: this.#parameters, token: this.#token() };
    const connection = (this.#connection = new Connection(this.#name, start, tracks));
    await connection.ready;
    byId("stop").hidden = false;
    say(title);
    return connection;
  }

  async #playFile(file, rate, connect) {
    say(`Reading ${file.name}`);
    const samples = await decode(file, rate);
    const connection = await connect(`Sending ${file.name}`);
    const chunk = Math.round(rate * CHUNK_SECONDS);
    let due = performance.now();
    for (let at = 0; at < samples.length && connection.isSending; at += chunk) {
      connection.send(samples.subarray(at, at + chunk));
      due = byId("paced").checked ? due + 1000 * CHUNK_SECONDS : 0;
      if (due) await sleep(due - performance.now());
      else due = performance.now();
      while (connection.isCongested) await sleep(10);
    }
    connection.end();
    return `${file.name}: ${await connection.done}`;
  }

  async #listen(rate, connect) {
    if (!navigator.mediaDevices) throw new Error("A browser gives the microphone only to localhost or HTTPS.");
    const audio = { channelCount: 1, noiseSuppression: false, echoCancellation: false };
    const microphone = await navigator.mediaDevices.getUserMedia({ audio });
    let context;
    try {
      context = new AudioContext({ sampleRate: rate });
      await context.audioWorklet.addModule("static/capture.js");
      const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
      const capture = new AudioWorkletNode(context, "capture", options);
      context.createMediaStreamSource(microphone).connect(capture);
      const connection = await connect("Listening");
      capture.port.onmessage = ({ data }) => connection.send(data);
      return `Microphone: ${await connection.done}`;
    } finally {
      for (const track of microphone.getTracks()) track.stop();
      context?.close();
    }
  }
}

function say(text, isBad = false) {
  Object.assign(byId("progress"), { textContent: text, className: isBad ? "error" : "" });
}

/** A file's samples, as mono at the model's rate. */
async function decode(file, rate) {
  const context = new OfflineAudioContext(1, 1, rate);
  const buffer = await context.decodeAudioData(await file.arrayBuffer()).catch(() => {
    throw new Error(`${file.name} is not audio that this browser can read; try WAV, FLAC or MP3.`);
  });
  const mono = new Float32Array(buffer.length);
  for (let channel = 0; channel < buffer.numberOfChannels; channel++) {
    buffer.getChannelData(channel).forEach((x, at) => (mono[at] += x / buffer.numberOfChannels));
  }
  return mono;
}
