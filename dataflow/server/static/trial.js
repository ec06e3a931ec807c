// A visitor's own stream, from a file or the microphone.
import { Call, answerOf } from "./call.js";
import { Connection } from "./connection.js";
import { byId, inSeconds, say, sleep } from "./dom.js";
import { NumberField, parameterField, wholeNumbers } from "./fields.js";
import { AudioFile, FileCaller, Microphone, onAbort } from "./sources.js";
import { Tracks } from "./tracks.js";

const MOST_MESSAGE_BYTES = 1 << 16;
const TAIL_MS = 2000; // how long the last outputs may take after Stop

/** The controls. At most one run is on display, and it is the last that was asked for. */
export class Trial {
  #token;
  #model;
  #input; // its name and port, if the model takes audio
  #isCall = false;
  #parameters = {};
  #fields = [];
  #rate = 16000;
  #rateField = new NumberField("Sample rate", "16000", wholeNumbers(8000, 96000), (rate) => (this.#rate = rate));
  #run = null;

  constructor(token) {
    this.#token = token;
    byId("rate").append(this.#rateField.element);
    const play = (file) => file && this.#input && this.#play(file);
    byId("choose").onclick = () => byId("file").click();
    byId("file").onchange = ({ target }) => {
      play(target.files[0]);
      target.value = "";
    };
    byId("microphone").onclick = () => this.#start(new Microphone(this.#isCall));
    byId("stop").onclick = () => this.#run.stop();
    document.ondragover = (event) => {
      event.preventDefault();
      byId("drop").classList.add("over");
    };
    document.ondragleave = () => byId("drop").classList.remove("over");
    document.ondrop = (event) => {
      event.preventDefault();
      byId("drop").classList.remove("over");
      play(event.dataTransfer.files[0]);
    };
  }

  /** Show the controls for a model, with a notice in place of any results. */
  offer(model, notice) {
    this.#clear(notice);
    const inputs = Object.entries(model.inputs);
    this.#model = model;
    this.#input = inputs.length === 1 && inputs[0][1].pcm ? { name: inputs[0][0], ...inputs[0][1] } : null;
    byId("no-audio").hidden = Boolean(this.#input);
    byId("audio-controls").hidden = !this.#input;
    this.#isCall = Boolean(this.#input && answerOf(model));
    byId("try-title").textContent = this.#isCall ? "Talk to it" : "Try it";
    byId("stop").textContent = this.#isCall ? "Hang up" : "Stop";
    byId("try-card").classList.toggle("call", this.#isCall);
    byId("pacing").hidden = this.#isCall;
    byId("call-hint").hidden = !this.#isCall;
    byId("rate").hidden = Boolean(this.#input?.rate);
    this.#parameters = {};
    this.#fields = Object.entries(model.values).map(([name, value]) =>
      parameterField(name, model.parameters[name].dtype, value, (changed) => {
        this.#parameters[name] = changed;
        this.#run?.set({ [name]: changed });
      }),
    );
    byId("parameters").replaceChildren(...this.#fields.map((field) => field.element));
  }

  /** In a call that a file began, each further file is the caller's next turn. */
  async #play(file) {
    if (!this.#isCall) return this.#start(new AudioFile(file, () => byId("paced").checked));
    const run = this.#run;
    if (!(run?.isOpen && run.source instanceof FileCaller)) return this.#start(new FileCaller(file));
    const problem = await run.source.say(file).catch(({ message }) => `${message}.`);
    if (run.isOpen) say("progress", problem ?? `${run.source.name}: streaming`, Boolean(problem));
  }

  #clear(notice, isBad = false) {
    this.#run?.discard();
    this.#run = null;
    byId("stop").hidden = true;
    say("progress", notice, isBad);
  }

  async #start(source) {
    for (const field of this.#fields) field.commit(); // dropping a file leaves the focus in a field
    if (!this.#input.rate && !this.#rateField.commit()) {
      return this.#clear(`${source.name}: correct the sample rate, and try again.`, true);
    }
    this.#clear("");
    const rate = this.#input.rate ?? this.#rate;
    const start = () => ({ encoding: "f32le", rate, parameters: this.#parameters, token: this.#token() });
    const run = (this.#run = new Run(source, this.#model, this.#input.name, rate, this.#isCall));
    byId("stop").hidden = false;
    const outcome = await run.perform(start);
    if (run !== this.#run) return;
    byId("stop").hidden = true;
    say("progress", `${source.name}: ${outcome.text}.`, outcome.isBad);
  }
}

/** One source's stream, from opening the source to the last output. */
class Run {
  #source;
  #model;
  #rate;
  #isCall;
  #view;
  #connection = null;
  #seconds = null; // the source's length, if it has one
  #isStopped = false;
  #over = new AbortController(); // aborted when no more input is wanted, which frees the source

  constructor(source, model, inputName, rate, isCall) {
    [this.#source, this.#model, this.#rate, this.#isCall] = [source, model, rate, isCall];
    const interrupt = (node) => this.#connection.interrupt(node);
    this.#view = isCall ? new Call(byId("tracks"), model, rate, interrupt) : new Tracks(byId("tracks"), inputName, rate);
  }

  get source() {
    return this.#source;
  }

  get isOpen() {
    return !this.#over.signal.aborted;
  }

  /** Gives how it went, as `{ text, isBad }`. */
  async perform(start) {
    let problem = null;
    try {
      say("progress", `${this.#source.name}: opening`);
      this.#seconds = await this.#unlessOver(this.#source.open(this.#rate, this.#over.signal));
      if (!this.#over.signal.aborted) problem = await this.#stream(start);
    } catch (error) {
      problem = error.message;
      this.#connection?.abandon(problem);
    }
    this.#over.abort();
    this.#view.finish();
    return { text: this.#summary(problem), isBad: problem !== null };
  }

  set(parameters) {
    this.#connection?.set(parameters);
  }

  async stop() {
    this.#isStopped = true;
    this.#over.abort();
    say("progress", `${this.#source.name}: stopping`);
    const isOwed = !this.#isCall && this.#view.sent > 0;
    if (isOwed) await sleep(TAIL_MS);
    this.#connection?.abandon(isOwed ? "the server did not send its last outputs in time" : null);
  }

  discard() {
    this.#over.abort();
    this.#connection?.abandon("another run took over");
    this.#view.discard();
  }

  /** Gives null, or the reason why the stream did not end well. */
  async #stream(start) {
    say("progress", `${this.#source.name}: connecting`);
    const { promise: ready, resolve } = Promise.withResolvers();
    const connection = new Connection(this.#model.name, () => ({ ...start(), interrupts: this.#isCall }), {
      ready: ({ outputs }) => resolve(this.#view.show(outputs, this.#seconds)),
      output: (token) => this.#view.addOutput(token),
      interrupted: ({ outputs }) => this.#view.cut(outputs),
    });
    this.#connection = connection;
    connection.closed.then(() => this.#over.abort());
    await this.#unlessOver(ready);
    if (!this.#over.signal.aborted) {
      say("progress", `${this.#source.name}: streaming`);
      await this.#source.pour(this.#sink(), this.#over.signal);
    }
    connection.end();
    return connection.closed;
  }

  #sink() {
    const connection = this.#connection;
    return {
      mostSamples: Math.floor(Math.min(MOST_MESSAGE_BYTES, this.#model.message_bytes) / 4),
      isCongested: () => connection.isCongested,
      send: (samples) => {
        if (!connection.isSending) return;
        connection.send(samples);
        this.#view.addInput(samples);
      },
    };
  }

  #unlessOver(promise) {
    return Promise.race([promise, new Promise((resolve) => onAbort(this.#over.signal, resolve))]);
  }

  #summary(problem) {
    const { sent, answered, tokens } = this.#view;
    if (!sent) return problem ?? (this.#isStopped ? "stopped before any audio was sent" : "it holds no audio");
    const place = (at) => inSeconds(at) + (this.#seconds ? ` of ${inSeconds(this.#seconds)}` : "");
    if (problem) return `${this.#isStopped ? "stopped" : "failed"} at ${place(answered)}: ${problem}`;
    if (this.#isCall) return `ended after ${inSeconds(sent)}`;
    const isWhole = !this.#seconds || sent >= this.#seconds;
    return `${isWhole ? "done" : `stopped at ${place(sent)}`}, with ${tokens} output tokens`;
  }
}
